"""What differs between the two engines. sm80.py and sm90.py fill it in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from cudnn_attn.engines.native.heuristics import HeadClass, Tiles
from cudnn_attn.engines.native.params import Cache, Operand, Params, ServingParams
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

if TYPE_CHECKING:
    from cudnn_attn.engines.native.serving.kernels import Variant as ServingVariant

CSRC = Path(__file__).with_name("csrc")
Macros = Mapping[str, int | str]


class Architecture(ABC):
    name: str
    gpus: range  # their compute capabilities
    # Its CTAs draw work tiles from a counter, and a serving step's launches overlap. Otherwise
    # each CTA takes one work tile.
    is_persistent: bool
    has_fp8: bool = False  # a forward in eight bits
    is_portable: bool  # as for a `Kernel`
    most_smem_kib: int  # that is dynamic, in one CTA
    decode_pipeline: int  # the most bytes that a warp of csrc/decode/decode.cu has in flight
    decode_sequences: int  # the most that it takes

    def most_ctas(self, ctas_per_sm: int, sms: int) -> int:
        return sms * ctas_per_sm if self.is_persistent else 2**31 - 1

    @abstractmethod
    def head_class(
        self,
        d: int,
        d_v: int,
        has_margin: bool = False,
        is_block_sparse: bool = False,
        has_wide_table: bool = False,
    ) -> HeadClass | None:
        """`is_block_sparse` makes the blocks fit the 64 x 64 tiles of a mask's or a bias's map.

        An fp32 bias with every row takes as many registers as a block's scores.
        """

    def in_eight_bits(self, heads: HeadClass, is_plain: bool) -> HeadClass:
        """With the tiles of such a forward. `is_plain` is whether no option takes registers."""
        return heads

    def in_pairs(self, heads: HeadClass) -> HeadClass:
        """With the forward's tiles for a call whose query heads read the same keys in pairs."""
        return heads

    @abstractmethod
    def training_kernel(
        self, entry: str, params: type[P], heads: HeadClass, tiles: Tiles, macros: Macros
    ) -> Kernel[P]:
        """The "forward", "tangent", "backward_dq", "backward_dkv" or "backward_dkv_wide"."""

    @abstractmethod
    def around_fused(
        self, heads: HeadClass, element: str
    ) -> tuple[Kernel[Params], Kernel[Params] | None]:
        """The kernels before and after the fused backward. They take Q work tiles."""

    @abstractmethod
    def operand(self, x: Tensor, order: str, rows: int, index: int) -> Operand:
        """For a kernel on GPU `index` that loads `rows` tokens at a time."""

    @abstractmethod
    def serving_tiles(self, variant: "ServingVariant") -> tuple[int, Tiles]:
        """With the rows of a work tile."""

    @abstractmethod
    def serving_kernel(self, variant: "ServingVariant") -> Kernel[ServingParams]: ...

    @abstractmethod
    def cache_operand(
        self, variant: "ServingVariant", cache: Cache, d: int, index: int
    ) -> Operand: ...


def tile_macros(tiles: Tiles, shared_bytes: int) -> dict[str, int | str]:
    return {
        "BLOCK": tiles.block,
        "STAGES": tiles.stages,
        "TILE_STAGES": tiles.tile_stages,
        "WARPGROUPS": tiles.warpgroups,
        "CTAS_PER_SM": tiles.ctas_per_sm,
        "SMEM_BYTES": shared_bytes,
    }
