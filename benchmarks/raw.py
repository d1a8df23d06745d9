"""cuDNN's backend called directly, as the floor for what a layer above it can cost.

Its buffers, workspace and offsets are made once, outside the timed call.
"""

import cudnn
import torch

TYPES = {
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float32: cudnn.data_type.FLOAT,
    torch.int32: cudnn.data_type.INT32,
    torch.int64: cudnn.data_type.INT64,
}


class RawGraph:
    def __init__(self, problem):
        self.problem, self.row, self.buffers = problem, problem.row, {}
        self.handle = cudnn.create_handle()
        self.graph = cudnn.pygraph(
            io_data_type=cudnn.data_type.BFLOAT16,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self.handle,
        )

    def column(self, values):
        tensor = self.graph.tensor([len(values), 1, 1, 1], [1, 1, 1, 1], TYPES[values.dtype])
        self.buffers[tensor] = values
        return tensor

    def bind(self, buffer, tensor=None):
        """Declares a (b, s, h, d) buffer as an input, or as the output `tensor`."""
        by_head = buffer.transpose(1, 2)
        dims, strides = list(by_head.shape), list(by_head.stride())
        if self.row.documents:
            dims[0], dims[2] = self.row.documents, self.problem.longest
            strides[0] = dims[2] * strides[2]
        if tensor is None:
            tensor = self.graph.tensor(dims, strides, TYPES[buffer.dtype])
        else:
            tensor.set_output(True).set_dim(dims).set_stride(strides)
            tensor.set_data_type(TYPES[buffer.dtype])
        if self.row.documents:
            tensor.set_ragged_offset(self.column(self.problem.cu_seqlens.long() * strides[2]))
        self.buffers[tensor] = buffer
        return tensor

    def options(self):
        (left, right), corner = self.row.window, cudnn.diagonal_alignment
        unequal = self.row.s_kv or self.row.separate_offsets
        options = {
            "attn_scale": self.row.d**-0.5,
            "diagonal_alignment": corner.BOTTOM_RIGHT if unequal else corner.TOP_LEFT,
            "diagonal_band_left_bound": None if left is None else left + 1,
            "diagonal_band_right_bound": right,
        }
        if self.row.documents:
            options["use_padding_mask"] = True
            for side in ("seq_len_q", "seq_len_kv"):
                options[side] = self.column(self.problem.cu_seqlens.diff())
        return options

    def built(self, results):
        """A call that runs the backend's first choice of kernel, and returns `results`."""
        graph = self.graph
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        names = [graph.get_plan_name_at_index(i) for i in range(graph.get_execution_plan_count())]
        graph.build_plan_at_index(next(i for i, name in enumerate(names) if name.startswith("eng")))
        workspace = torch.empty(graph.get_workspace_size() + 16, dtype=torch.uint8, device="cuda")

        def run():
            graph.execute(self.buffers, workspace, self.handle)
            return results

        run.graph = graph
        return run


def forward(problem, implementation):
    raw, row = RawGraph(problem), problem.row
    out = torch.empty_like(problem.q)
    if row.documents:
        lse = torch.empty(1, row.s_q, row.h, 1, device="cuda")
    else:
        lse = torch.empty(row.b, row.h, row.s_q, 1, device="cuda").transpose(1, 2)
    inputs = [raw.bind(x) for x in (problem.q, problem.k, problem.v)]
    outputs = raw.graph.sdpa(
        *inputs, generate_stats=True, implementation=implementation, **raw.options()
    )
    for buffer, tensor in zip((out, lse), outputs, strict=True):
        raw.bind(buffer, tensor)
    return raw.built((out, lse))


def backward(problem, out, lse):
    raw, operands = RawGraph(problem), (problem.q, problem.k, problem.v)
    options = raw.options()
    if problem.row.documents:
        options |= dict.fromkeys(("max_total_seq_len_q", "max_total_seq_len_kv"), problem.row.s_q)
    inputs = [raw.bind(x) for x in (*operands, out, problem.dout, lse)]
    gradients = [torch.empty_like(x) for x in operands]
    for buffer, tensor in zip(gradients, raw.graph.sdpa_backward(*inputs, **options), strict=True):
        raw.bind(buffer, tensor)
    return raw.built(gradients)
