"""Small CUDA kernels, compiled with NVRTC and launched through cuda-python."""
