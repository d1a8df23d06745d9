"""Running a test on each engine, and in a CUDA graph."""

import gc

import torch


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
