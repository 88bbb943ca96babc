"""Replaying a function's kernels as one CUDA graph, which spares the time of launching each."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replayed[Result]:
    """A function of CUDA tensors of fixed shapes. Each call overwrites the result of the one before.

    The first calls run as usual, since a graph cannot hold compiling, tuning or lazy set-up.
    Those calls and the capture use `stream`, which must not be the default one.
    """

    def __init__(self, function: Callable[..., Result], warmup_calls: int, stream: torch.cuda.Stream) -> None:
        self._function, self._warmup_calls, self._stream = function, warmup_calls, stream
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Result:
        if self._warmup_calls:
            self._warmup_calls -= 1
            return self._warm_up(inputs)
        if self._graph is None:
            self._inputs = [tensor.clone() for tensor in inputs]
            graph = torch.cuda.CUDAGraph()
            # After a failed capture, `torch.cuda.graph` leaves its own stream current.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._result = self._function(*self._inputs)
            self._graph = graph
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        return self._result

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Result:
        # On the stream of the capture, for which cuDNN and autograd set things up.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result
