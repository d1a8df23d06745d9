"""The `torch` engine, on PyTorch's own operators."""
