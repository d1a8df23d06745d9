"""Rewrites that any engine may need. `base` says what a rewrite is."""
