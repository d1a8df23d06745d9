"""Checks of single arguments, which raise errors that name them."""
