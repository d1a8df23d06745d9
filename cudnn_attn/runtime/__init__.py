"""What the library needs from the machine: the GPU, the JIT, the disk store and settings."""
