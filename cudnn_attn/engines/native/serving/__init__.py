"""The forward of a serving step: any KV cache, with PackGQA and split-KV."""
