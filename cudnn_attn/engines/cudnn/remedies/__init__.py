"""The rewrites that only cuDNN needs. `quirks` says when each applies."""
