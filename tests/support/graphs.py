"""Running a call compiled, or in a CUDA graph."""

import gc

import torch


def compiled(function, device, **options):
    """On Inductor for a GPU. For a CPU that would take a C++ compiler, and many seconds."""
    return torch.compile(function, backend=backend_for(device), **{"fullgraph": True} | options)


def backend_for(device):
    return "inductor" if device == "cuda" else "aot_eager"


def capture(step, warm_up=True):
    if warm_up:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            step()
        torch.cuda.synchronize()
    gc.collect()  # PyTorch cannot destroy an earlier test's graph during a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return graph, results
