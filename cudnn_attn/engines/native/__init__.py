"""Our own kernels, and the `sm90` engine that launches them. docs/kernels.md explains them."""
