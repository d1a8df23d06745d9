"""Checks our own kernels on the GPUs that they were never tested on."""
