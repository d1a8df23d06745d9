"""Our own kernels, and their engines `sm90` and `sm80`. docs/kernels.md explains them."""
