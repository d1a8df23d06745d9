"""`Args`: the tensors of one call to one pass."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from torch import Tensor

from cudnn_attn.functions.program import Traced
from cudnn_attn.masks.info import MaskInfo
from cudnn_attn.scales import Scales
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

Name = Literal[
    "q", "k", "v", "out", "lse", "dout", "dlse", "dq", "dk", "dv",
    "bias", "dbias", "rng", "alibi_slopes", "sink_logits", "tree", "max_scores", "dslopes",
    "indices",
]  # fmt: skip
Names = tuple[Name, ...]
Tensors = dict[Name, Tensor]

INPUTS: Names = ("q", "k", "v")
CACHES: Names = ("k", "v")
GRADIENTS: Names = ("dq", "dk", "dv")
QUERY_SIDE: Names = ("q", "out", "dout", "dq")
KEY_SIDE: Names = ("k", "v", "dk", "dv")


@dataclass(eq=False, repr=False)
class Args:
    """The inputs, and the buffers for the results. There is a sequence, a query and a key.

    Only q, k, v, the bias, the tree and the indices may be strided or misaligned. A rewrite never
    changes the `Args` that it gets: it hands on `args | {"q": other}`, or a `copy()`.

    In a tangent pass, the names of gradients hold tangents, and may be strided. Those of the inputs
    are given, and `dout` and `dlse` are the results, which start as zeros.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None = None
    dout: Tensor | None = None
    dlse: Tensor | None = None
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    bias: Tensor | None = None
    dbias: Tensor | None = None
    rng: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sink_logits: Tensor | None = None
    tree: Tensor | None = None
    indices: Tensor | None = None  # of the top-k keys
    max_scores: Tensor | None = None
    q_rope: Tensor | None = None  # the rest of q's head size, if the pass has `q_rope_from`
    dslopes: Tensor | None = None  # only a tangent pass has it
    seqlens: SeqlenInfo | None = None  # None for a dense batch
    mask: MaskInfo | None = None
    scales: Scales | None = None
    score_mod: Traced | None = None
    # By its captured tensors: zeros that a backward adds to.
    dcaptured: dict[int, Tensor] = field(default_factory=dict)
    has_own_results: bool = False  # the caller gave no buffer for the output or a gradient

    def __getitem__(self, name: Name) -> Tensor:
        """A tensor that the pass is known to have."""
        tensor: Tensor | None = getattr(self, name)
        assert tensor is not None, name
        return tensor

    def __or__(self, tensors: Mapping[Name, Tensor]) -> Self:
        changed = self.copy()
        vars(changed).update(tensors.items())
        return changed

    @classmethod
    def of(cls, args: "Args") -> Self:
        """A shallow copy as this class, made in a fifth of the time that `copy.copy` takes."""
        made = object.__new__(cls)
        vars(made).update(vars(args))
        return made

    def copy(self) -> Self:
        return self.of(self)

    def with_seqlens(self, seqlens: SeqlenInfo) -> Self:
        changed = self.copy()
        changed.seqlens = seqlens
        return changed

    def present(self, names: Iterable[Name]) -> list[Name]:
        return [name for name in names if getattr(self, name) is not None]

    def batch(self, order: str) -> SeqlenInfo:
        """`seqlens`, or for a dense batch what the shapes of q and k say."""
        return self.seqlens or SeqlenInfo.of(self.q, self.k, None, order)

    def take(self, name: Name, found: Tensor) -> None:
        """Fills a result from a tensor that an operator has allocated, with no copy if it can."""
        result = self[name]
        if self.has_own_results and found.dtype == result.dtype and found.is_contiguous():
            result.set_(
                found.untyped_storage(), found.storage_offset(), result.shape, result.stride()
            )
        else:
            result.copy_(found)

    def write_empty(self, backward: bool) -> None:
        """The results when no query sees any key."""
        results: Names = (*GRADIENTS, "dbias") if backward else ("out", "lse")
        for name in self.present(results):
            self[name].fill_(-math.inf if name == "lse" else 0)
