"""A user's `score_mod` or `mask_mod`, traced into a program that any engine can run."""
