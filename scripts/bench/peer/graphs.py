"""CUDA graphs, which launch all the kernels of a step at once."""

from collections.abc import Callable

import torch

from bench.peer.linear import DEVICE


def replayed(function: Callable[[], None]) -> Callable[[], None]:
    """Run the function once and record it, and from then on replay the record.

    It must update its tensors in place. Without a GPU it is simply called, so that tests can check
    its arithmetic.
    """
    if DEVICE.type != "cuda":
        return function
    graph: torch.cuda.CUDAGraph | None = None

    def run() -> None:
        nonlocal graph
        if graph is not None:
            graph.replay()
            return
        stream = torch.cuda.Stream()  # PyTorch asks for the first call to be on a side stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # this records the kernels, and does not run them
            function()

    return run
