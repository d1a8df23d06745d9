"""The class behind `CUSTOM`. vLLM has that one name for all forms of the backend."""

from typing import Any

from ._interface import require_known_interface

require_known_interface()

# They subclass what was checked.
from ._backends import MLABackend, PlainBackend, SparseMLABackend  # noqa: E402


class Backend(PlainBackend):
    """vLLM validates this class for a layer, and then imports the class that it names.

    So it names the form that it validated, and an MLA model may have a draft model that is not.
    """

    _form: type[PlainBackend | MLABackend | SparseMLABackend] = PlainBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        of_mla = SparseMLABackend if layer["use_sparse"] else MLABackend
        cls._form = of_mla if layer["use_mla"] else PlainBackend
        return list(cls._form.validate_configuration(**layer))

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._form.__module__, cls._form.__qualname__
