"""Captures a program, or the update, as CUDA graphs."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast.trainer.replay.program import Program
from abreast.trainer.replicas.transfer import copy_into

T = TypeVar("T")

one_at_a_time = threading.RLock()  # Recordings, captures and compilations must not overlap, not even two trainers'.


class Capturer:
    """Captures on one GPU, into one memory pool. Its graphs must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first: torch.cuda.CUDAGraph | None = None  # A pool cannot be used again once all its graphs are gone.

    def has_room(self) -> bool:
        """Each recording keeps its inputs and gradients, and the pool its activations. A quarter must still be free."""
        free, total = torch.cuda.mem_get_info(self._device)
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return free + cached > total / 4

    def warm_up(self, function: Callable[[], object]) -> None:
        """Lets libraries make their workspaces for the capture stream, which they cannot do during a capture."""
        stream, caller = _capture_stream(self._device), torch.cuda.current_stream(self._device)
        stream.wait_stream(caller)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                function()
        finally:
            caller.wait_stream(stream)

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Runs no kernel. Returns a call that does, and the tensors in which it leaves `function`'s results."""
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        # The outer stream context puts the caller's stream back even if the capture fails as it ends.
        pool = self._first.pool() if self._first else None
        with (
            one_at_a_time,
            torch.cuda.device(self._device),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            results = function()
        self._first = self._first or graph
        return graph.replay, results


def capturer_for(device: torch.device) -> Capturer | None:
    return Capturer(device) if device.type == "cuda" else None


def graphed(program: Program, capturer: Capturer, inputs: list[Tensor], seed: Tensor | None) -> Program:
    """The same program as graphs. Its gradients are valid until the capturer's next graph runs.

    `seed` is the tensor that `backward` will always be given, or `None` if there is no backward pass.
    """
    static = [tensor.detach().clone() for tensor in inputs]

    def run_once() -> None:
        saved = program.forward(*static)[1]
        if seed is not None:
            program.backward(saved, seed)

    capturer.warm_up(run_once)
    run_forward, (outputs, saved) = capturer.capture(lambda: program.forward(*static))
    if seed is not None:
        # Handing `saved` over lets the pool use the activations' memory again, for backward and for other shapes.
        run_backward, gradients = capturer.capture(lambda: program.backward(saved, seed))
    saved.clear()

    def forward(*batch: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        copy_into(static, batch)
        run_forward()
        return [output.clone() for output in outputs], []

    def backward(*_: Any) -> list[Tensor | None]:
        run_backward()
        return list(gradients)

    return Program(forward, backward)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # Torch's default one belongs to whichever GPU captured first.
