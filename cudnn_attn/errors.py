"""The exceptions and the warning that the library raises."""

from collections.abc import Mapping


class AttentionError(Exception):
    """The base of every error raised by cudnn_attn."""


class InvalidInputError(AttentionError, ValueError):
    """An argument is wrong. The message names it, what came and what was expected."""


class UnsupportedError(AttentionError):
    """The request is valid, but no permitted engine serves it.

    `reasons` maps each engine's name to why it refused.
    """

    def __init__(self, reasons: Mapping[str, str]) -> None:
        self.reasons = dict(reasons)
        super().__init__(self.reasons)

    def __str__(self) -> str:
        lines = [f"  {engine}: {reason}" for engine, reason in self.reasons.items()]
        return "\n".join(["this attention is not supported:", *lines])


class FallbackWarning(UserWarning):
    """Every fast engine refused a request on a GPU, so the slow reference engine runs it."""


class StoreWarning(UserWarning):
    """The disk store cannot be read or written, so plans are built in each process."""


def invalid(name: str, got: object, expected: str) -> InvalidInputError:
    """The error for argument `name`, in the one form that all of them take."""
    return InvalidInputError(f"{name}: expected {expected}, got {got}")
