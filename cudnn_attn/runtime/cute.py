"""The CuTe DSL, in which the frontend's own kernels are written."""

import functools
import importlib
import warnings


@functools.cache
def hide_cute_warnings() -> None:
    """They are about the frontend's code. The DSL turns them on at import, so that comes first."""
    importlib.import_module("cutlass")
    for category in (DeprecationWarning, UserWarning):
        warnings.filterwarnings("ignore", category=category, module=r"(cutlass|cudnn)\.")
