"""Writes a `GraphSpec` as one cuDNN SDPA node with named tensors."""

from collections.abc import Sequence
from typing import Any

import cudnn
import torch

from cudnn_attn.descriptor.layouts import contiguous_strides
from cudnn_attn.descriptor.resolved import MOST_KEY_EDGES
from cudnn_attn.engines.args import INPUTS, KEY_SIDE, QUERY_SIDE, Name
from cudnn_attn.engines.cudnn.graph import fp8_support
from cudnn_attn.engines.cudnn.graph.program import outline
from cudnn_attn.engines.cudnn.graph.score_mod import ScoreMod
from cudnn_attn.engines.cudnn.graph.spec import Edges, GraphSpec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.functions.dtypes import DTYPES

_TYPES = {
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float16: cudnn.data_type.HALF,
    torch.float32: cudnn.data_type.FLOAT,
    torch.float8_e4m3fn: cudnn.data_type.FP8_E4M3,
    torch.float8_e5m2: cudnn.data_type.FP8_E5M2,
    torch.int32: cudnn.data_type.INT32,
    torch.int64: cudnn.data_type.INT64,
}
_BACKWARD_INPUTS: tuple[Name, ...] = (*INPUTS, "out", "dout", "lse")


def make_graph(spec: GraphSpec, **where: Any) -> cudnn.pygraph:
    """A validated graph. `where` holds the `pygraph` arguments that name its device."""
    graph = cudnn.pygraph(
        name="attention_backward" if spec.backward else "attention_forward",
        io_data_type=_TYPES[spec.dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        **where,
    )
    writer = (_FP8Writer if spec.dtype.itemsize == 1 else _Writer)(graph, spec)
    if spec.backward:
        writer.backward()
    else:
        writer.forward()
    try:
        if spec.kv_dtype != spec.dtype:  # only that class of kernels reads an FP8 cache
            graph.select_numeric_notes([cudnn.numerical_note.BATCH_INVARIANT])
        graph.validate()
    except (cudnn.cudnnGraphNotSupportedError, ValueError) as error:
        raise UnsupportedError({"cudnn": str(error)}) from None
    return graph


def offsets_name(name: str) -> str:
    return f"{name}_offsets"


def edge_name(number: int) -> str:
    return f"mask_{number}"


class _Writer:
    def __init__(self, graph: cudnn.pygraph, spec: GraphSpec) -> None:
        self.graph = graph
        self.spec = spec
        self.s_q = spec.declared_rows
        choice = cudnn.attention_implementation
        self.implementation = choice.COMPOSITE if spec.composite else choice.AUTO

    def forward(self) -> None:
        spec = self.spec
        out, lse = self.graph.sdpa(
            *(self.operand(name) for name in INPUTS),
            generate_stats=spec.lse,
            implementation=self.implementation,
            **self.options(),
        )
        self.result("out", out)
        if spec.lse:
            self.result("lse", lse)

    def backward(self) -> None:
        spec = self.spec
        operands = [self.operand(name) for name in _BACKWARD_INPUTS]
        options = self.options()
        if spec.dbias:
            assert spec.bias
            if spec.softcap and not spec.only_dbias:
                raise UnsupportedError({"cudnn": "one graph with softcap has no bias gradient"})
            dims = (spec.bias.b, spec.bias.h, self.s_q, spec.s_kv)
            options["dBias"] = self.tensor("dbias", dims, spec.dtype).set_output(True)
        if spec.sink_logits:
            options["dSink_token"] = self.per_sequence(
                "dsink", 1, spec.h, torch.float32
            ).set_output(True)
        if spec.by_tokens:
            options["max_total_seq_len_q"] = spec.tokens_q
            options["max_total_seq_len_kv"] = spec.tokens_kv
        gradients = self.graph.sdpa_backward(
            *operands, use_deterministic_algorithm=spec.deterministic, **options
        )
        for name, gradient in zip(spec.results, gradients, strict=True):
            self.result(name, gradient)

    def options(self) -> dict[str, Any]:
        """The arguments that both passes share."""
        spec = self.spec
        options: dict[str, Any] = {"attn_scale": spec.scale}
        if spec.bias:
            if spec.bias.pre_scale or spec.bias.dtype not in (spec.dtype, torch.float32):
                reason = "one graph takes only a post-scale bias, in q's dtype or float32"
                raise UnsupportedError({"cudnn": reason})
            rows = 1 if spec.bias.one_row else spec.s_q
            dims = [spec.bias.b, spec.bias.h, rows, spec.s_kv]
            strides = list(contiguous_strides(dims))
            if spec.bias_all_rows:
                dims[2], strides[2] = self.s_q, 0
            options["bias"] = self.tensor("bias", dims, spec.bias.dtype, strides)
        if spec.dropout:
            seed, offset = (self.column(name, 1, torch.int64) for name in ("seed", "offset"))
            options["dropout"] = (spec.dropout, seed, offset)
        if spec.page_size:
            options["paged_attention_max_seq_len_kv"] = spec.s_kv
            for name in "kv":
                table = self.tensor(
                    f"{name}_pages", (spec.b, 1, spec.s_kv // spec.page_size, 1), torch.int32
                )
                options[f"paged_attention_{name}_table"] = table
        if spec.has_lengths:
            options["seq_len_q"] = self.column("lens_q", spec.b, torch.int32)
            options["seq_len_kv"] = self.column("lens_kv", spec.b, torch.int32)
        if spec.sink_logits:
            options["sink_token"] = self.per_sequence("sink_logits", 1, spec.h, torch.float32)
        if not spec.needs_score_mod:
            return options | self.mask()
        if abs(spec.band.origin or 0) > 2**30:
            raise UnsupportedError({"cudnn": "ALiBi's distances must fit in 32 bits"})
        score_mod = ScoreMod(
            spec,
            lens=[options["seq_len_q"], options["seq_len_kv"]] if spec.has_lengths else [],
            shifts=self.per_sequence("shifts", spec.b, 1, torch.int32)
            if spec.reads_shifts
            else None,
            slopes=self.per_sequence("alibi_slopes", spec.slopes_b, spec.h, torch.float32)
            if spec.slopes_b
            else None,
            edges=self.edges(spec.edges) if spec.edges else [],
            operands=self.score_mod_operands() if spec.score_mod else {},
        )
        return options | score_mod.options()

    def score_mod_operands(self) -> dict[int, Any]:
        spec = self.spec
        _, operands, refusal = outline(spec.score_mod, spec.backward)
        if refusal or spec.bias:
            raise UnsupportedError({"cudnn": f"takes no score_mod with {refusal or 'a bias'}"})
        return {
            x.value: self.per_sequence(x.name, 1, spec.h if x.by_head else 1, DTYPES[x.kind])
            for x in operands
        }

    def edges(self, mask: Edges) -> list[Any]:
        if not mask.count:
            reason = f"takes one range in a row of a mask, or {MOST_KEY_EDGES} edges in a column"
            raise UnsupportedError({"cudnn": reason})
        if min(self.spec.s_q, self.spec.s_kv) == 1:
            raise UnsupportedError({"cudnn": "takes a mask of one row or column only as a bias"})
        dims = [mask.b, mask.h, *((self.s_q, 1) if mask.by_row else (1, self.spec.s_kv))]
        strides = list(contiguous_strides(dims))
        if self.spec.edges_all_rows:
            dims[2], strides[2] = self.s_q, 0
        return [self.tensor(edge_name(i), dims, torch.int32, strides) for i in range(mask.count)]

    def per_sequence(self, name: str, b: int, h: int, dtype: torch.dtype) -> Any:
        if b > 1 and self.spec.scalars_all_rows:
            return self.tensor(name, (b, h, self.s_q, 1), dtype, (h, 1, 0, 1))
        return self.tensor(name, (b, h, 1, 1), dtype)

    def mask(self) -> dict[str, Any]:
        """The band, as bounds that count outward from the diagonal of a corner."""
        spec = self.spec
        band, bottom_right = spec.band, spec.band.per_sequence_offset
        offset = spec.s_kv - spec.s_q
        if not spec.ragged and offset > 0 and not spec.bias and not spec.dropout:
            bottom_right = band.high == offset or not band.holds_diagonal
            band = band.shifted(-offset) if bottom_right else band
        if not band.holds_diagonal:
            raise UnsupportedError({"cudnn": "one graph's band must hold the diagonal of a corner"})
        corner = cudnn.diagonal_alignment
        return {
            "use_padding_mask": spec.has_lengths,
            "diagonal_alignment": corner.BOTTOM_RIGHT if bottom_right else corner.TOP_LEFT,
            "diagonal_band_left_bound": None if band.low is None else 1 - band.low,
            "diagonal_band_right_bound": band.high,
        }

    def placement(self, name: Name) -> tuple[list[int], list[int], Any]:
        """A tensor's dimensions, strides and ragged offsets."""
        spec = self.spec
        ragged = spec.ragged
        if name == "lse":
            ragged = ragged and not spec.dense_lse
            dims = [spec.b, spec.h, self.s_q, 1]
            strides = [self.s_q * spec.h, 1, spec.h, 1] if ragged else [*contiguous_strides(dims)]
        else:
            _, heads, _, d = spec.dims(name)
            dims = [spec.b, heads, self.s_q if name in QUERY_SIDE else spec.s_kv, d]
            strides = list(spec.stride(name))
            if spec.page_size and name in KEY_SIDE:
                dims[0], dims[2], ragged = spec.b_kv or 2**31 - 1, spec.page_size, False
            if ragged:  # the offsets replace the batch stride, which need only look plausible
                strides[0] = max(dims[1] * strides[1], dims[2] * strides[2])
        offsets = self.column(offsets_name(name), spec.b + 1, torch.int64) if ragged else None
        return dims, strides, offsets

    def dtype_of(self, name: str) -> torch.dtype:
        if name.startswith("d") and self.spec.dtype.itemsize == 1:
            return torch.float8_e5m2
        return (
            torch.float32
            if name == "lse"
            else self.spec.kv_dtype
            if name in KEY_SIDE
            else self.spec.dtype
        )

    def operand(self, name: Name) -> Any:
        dims, strides, offsets = self.placement(name)
        return self.tensor(name, dims, self.dtype_of(name), strides, offsets)

    def result(self, name: Name, tensor: Any) -> None:
        dims, strides, offsets = self.placement(name)
        tensor.set_name(name).set_output(True).set_dim(dims).set_stride(strides)
        tensor.set_data_type(_TYPES[self.dtype_of(name)])
        if offsets is not None:
            tensor.set_ragged_offset(offsets)

    def column(self, name: str, size: int, dtype: torch.dtype) -> Any:
        return self.tensor(name, (size, 1, 1, 1), dtype)

    def tensor(
        self,
        name: str,
        dims: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
        offsets: Any = None,
    ) -> Any:
        return self.graph.tensor(
            name=name,
            dim=list(dims),
            stride=list(strides or contiguous_strides(dims)),
            data_type=_TYPES[dtype],
            ragged_offset=offsets,
        )


class _FP8Writer(_Writer):
    def forward(self) -> None:
        out, lse, *amax = self.graph.sdpa_fp8(
            *(self.operand(name) for name in INPUTS),
            *(self.column(name, 1, torch.float32) for name in fp8_support.FORWARD_SCALES),
            generate_stats=self.spec.lse,
            implementation=self.implementation,
            **self.options(),
        )
        self.result("out", out)
        if self.spec.lse:
            self.result("lse", lse)
        self.maxima(("amax_s", "amax_out"), amax)

    def backward(self) -> None:
        results = self.graph.sdpa_fp8_backward(
            *(self.operand(name) for name in _BACKWARD_INPUTS),
            *(self.column(name, 1, torch.float32) for name in fp8_support.BACKWARD_SCALES),
            use_deterministic_algorithm=self.spec.deterministic,
            **self.options(),
        )
        for name, gradient in zip(self.spec.results, results, strict=False):
            self.result(name, gradient)
        self.maxima(fp8_support.BACKWARD_AMAX, results[3:])

    def mask(self) -> dict[str, Any]:
        return {name.removeprefix("diagonal_band_"): x for name, x in super().mask().items()}

    def maxima(self, names: Sequence[str], tensors: Sequence[Any]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            tensor.set_name(name).set_output(True).set_dim([1] * 4).set_stride([1] * 4)
            tensor.set_data_type(cudnn.data_type.FLOAT)
