"""The `sm90` engine: our own kernels for Hopper. docs/kernels.md explains them."""
