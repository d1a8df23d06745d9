"""`FADescriptor`: everything that a plan depends on, as one ordered, hashable value."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from cudnn_attn.checks import values
from cudnn_attn.descriptor import files
from cudnn_attn.descriptor.enums import BiasType, MaskType, TensorType, engine_name
from cudnn_attn.descriptor.layouts import Layout, Shape
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import checked_text


def _strides(name: str, value: object) -> Shape:
    if not isinstance(value, tuple | list):
        raise invalid(name, repr(value), "a tuple of integers")
    return tuple(values.integer(name, stride, 0, 2**60) for stride in value)


def _field(check: Callable[[str, object], object], default: object = dataclasses.MISSING) -> Any:
    """A field that `check` validates and normalises. One that defaults to None may stay None."""
    return dataclasses.field(default=default, metadata={"check": check})


_count = functools.partial(values.integer, least=0, most=2**40)
_positive = functools.partial(values.integer, least=1, most=2**40)
_heads = functools.partial(values.integer, least=1, most=2**24)  # or the size of one
_window = functools.partial(values.integer, least=-1)


@functools.total_ordering
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FADescriptor:
    """One attention problem. docs/descriptors.md explains each field.

    A field left at None is derived from the others. It stays None on the object, so that
    `dataclasses.replace` derives it afresh; `key()` holds the derived value. Equality, hash and
    order all use the key.
    """

    b: int = _field(_count)
    h: int = _field(_heads)
    hg: int | None = _field(_heads, None)
    s_q: int = _field(_count)
    s_kv: int = _field(_count)
    d: int = _field(_heads)
    bias_b: int | None = _field(_count, None)
    bias_h: int | None = _field(_count, None)
    attn_scale: float | None = _field(values.real, None)
    is_training: bool = _field(values.flag, True)
    dropout_probability: float = _field(values.probability, 0.0)
    layout: Layout | str = _field(Layout._parse, Layout.BSHD_BSHD_BSHD)
    mask_type: MaskType | str = _field(MaskType._parse, MaskType.NO_MASK)
    window_size_left: int = _field(_window, -1)
    window_size_right: int = _field(_window, -1)
    deterministic: bool = _field(values.flag, False)
    bias_type: BiasType | str = _field(BiasType._parse, BiasType.NO_BIAS)
    fwd_tensor_type: TensorType | str | torch.dtype = _field(TensorType._parse, TensorType.BF16)
    bwd_tensor_type: TensorType | str | torch.dtype | None = _field(TensorType._parse, None)
    d_v: int | None = _field(_heads, None)
    align: str | int | None = _field(values.alignment, None)
    tokens_q: int | None = _field(_count, None)
    tokens_kv: int | None = _field(_count, None)
    b_kv: int | None = _field(_positive, None)
    bias_s_q: int | None = _field(_count, None)
    bias_tensor_type: TensorType | str | torch.dtype | None = _field(TensorType._parse, None)
    bias_requires_grad: bool | None = _field(values.flag, None)
    q_strides: Shape | None = _field(_strides, None)
    k_strides: Shape | None = _field(_strides, None)
    v_strides: Shape | None = _field(_strides, None)
    flexible: bool = _field(values.flag, False)
    sink_tokens: int = _field(functools.partial(values.integer, least=0), 0)
    softcap: float | None = _field(values.positive, None)
    alibi_b: int | None = _field(_positive, None)
    has_sink_logits: bool = _field(values.flag, False)
    sm_margin: int = _field(_count, 0)
    mask_b: int | None = _field(_positive, None)
    mask_h: int | None = _field(_positive, None)
    mask_row_ranges: int | None = _field(_count, None)
    mask_key_edges: int | None = _field(_count, None)
    mask_causal: bool = _field(values.flag, False)
    page_size: int | None = _field(_positive, None)
    kv_tensor_type: TensorType | str | torch.dtype | None = _field(TensorType._parse, None)
    out_tensor_type: TensorType | str | torch.dtype | None = _field(TensorType._parse, None)
    engine: str | None = _field(engine_name, None)
    batch_invariant: bool = _field(values.flag, False)
    tree_drafts: int = _field(functools.partial(values.integer, least=0, most=2**24), 0)
    score_mod: str | None = _field(checked_text, None)
    has_max_scores: bool = _field(values.flag, False)
    bias_never_learns: bool = _field(values.flag, False)
    has_token_scales: bool = _field(values.flag, False)
    top_k: int = _field(functools.partial(values.integer, least=0, most=2**24), 0)
    top_k_h: int | None = _field(_positive, None)

    def __post_init__(self) -> None:
        for field in _FIELDS:
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, field.metadata["check"](field.name, value))
        self.key()

    def key(self) -> tuple[Any, ...]:
        """The value of every field, in order, with the derived ones filled in."""
        return self._key

    @functools.cached_property
    def _resolved(self) -> Resolved:
        return Resolved(self)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        return tuple(getattr(self._resolved, field.name) for field in _FIELDS)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def _given(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        held = ((field, getattr(self, field.name)) for field in _FIELDS)
        return {field.name: value for field, value in held if value != field.default}

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, FADescriptor) else NotImplemented

    def __lt__(self, other: "FADescriptor") -> bool:
        return self._key < other._key if isinstance(other, FADescriptor) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in _FIELDS}

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._given().items())
        return f"FADescriptor({given})"

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "FADescriptor":
        """Reads a TOML file that holds one descriptor."""
        descs = read_descriptors(path)
        if len(descs) != 1:
            got = f"{len(descs)} (load_descriptors reads any number)"
            raise invalid(os.fspath(path), got, "a file of one descriptor")
        return descs[0]

    def to_file(self, path: str | os.PathLike[str]) -> None:
        """Writes the fields that differ from their defaults to a TOML file."""
        files.write(path, self._given())


_FIELDS = dataclasses.fields(FADescriptor)


def read_descriptors(path: str | os.PathLike[str]) -> list[FADescriptor]:
    required = {field.name: field.default is dataclasses.MISSING for field in _FIELDS}
    return files.read(path, required, FADescriptor)


def write_descriptors(path: str | os.PathLike[str], descs: Iterable[FADescriptor]) -> None:
    files.write_many(path, [desc._given() for desc in descs])


def resolve(desc: object) -> Resolved:
    if not isinstance(desc, FADescriptor):
        raise invalid("desc", type(desc).__name__, "an FADescriptor")
    return desc._resolved
