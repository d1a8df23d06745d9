"""Small CUDA kernels for any GPU. Each module launches those of its namesake in csrc/."""
