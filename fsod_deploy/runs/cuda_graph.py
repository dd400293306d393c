"""A network's whole pass as one CUDA graph per batch size, which spares the launch of each kernel."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from ..models import PIXELS, Features, Network, best_candidates
from ..runtime import Arrays

_WARM_UP_PASSES = 3
_MOST_GRAPHS = 8


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, Tensor]
    outputs: Features


class CudaGraphRunner:
    """With `half`, convolutions and linear layers compute in FP16. It serves one caller at a time."""

    def __init__(self, network: Network, candidates: int, *, half: bool) -> None:
        self._trunk, self._head = network.trunk.in_form("cuda_graph"), network.head.in_form("cuda_graph")
        self._candidates = candidates
        self._half = half
        self._graphs: dict[int, _Captured] = {}
        self._lock = threading.Lock()

    @torch.no_grad()
    def __call__(self, pixels: Tensor, size: Tensor) -> Arrays:
        """The head's candidates."""
        with self._lock:
            if len(pixels) not in self._graphs:
                if len(self._graphs) == _MOST_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
                self._graphs[len(pixels)] = self._capture(pixels.clone(), size.clone())
            graph, inputs, outputs = self._graphs[len(pixels)]
            for buffer, given in zip(inputs, (pixels, size), strict=True):
                buffer.copy_(given)
            graph.replay()
            return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

    def static_pass(self, pixels: Tensor, size: Tensor) -> Features:
        """What is captured. It reads no value on the host, and after the first pass it sends none."""
        with torch.autocast("cuda", torch.float16, enabled=self._half, cache_enabled=False):
            return best_candidates(self._head(self._trunk(pixels, size) | {PIXELS: pixels}), self._candidates)

    def _capture(self, pixels: Tensor, size: Tensor) -> _Captured:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                self.static_pass(pixels, size)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self.static_pass(pixels, size)
        return _Captured(graph, (pixels, size), outputs)
