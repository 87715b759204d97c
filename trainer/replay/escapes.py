"""Catches what a recording of operators would miss: values that pass through Python."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast.trainer.extra_calls import ExtraCall, where
from abreast.trainer.nested import tensors_in

_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
}
_BUILDS_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.__getitem__}
_SHAPED_BY_LAST_TENSOR = {torch._pack_padded_sequence, torch.tensor_split, Tensor.tensor_split}


class Unrecordable(BaseException):  # Not an Exception, so that it passes through the user's handlers.
    """Says why a step cannot be recorded, and what to change."""

    def __init__(self, why: str, fix: str, place: str | None = None) -> None:
        super().__init__(why, fix, where() if place is None else place)

    def __str__(self) -> str:
        why, fix, place = self.args
        return f"{why}{place}. {fix}"


class TensorReads(TorchFunctionMode):
    """Reports each tensor whose values Python is about to see."""

    def __init__(self, on_read: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self._on_read = on_read
        self.only_checking = False  # Inside a function that reads values just to validate them.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        read: list[Tensor] = []
        only_checking = _only_checks(func, args, kwargs)
        if func in _READS and not only_checking:
            read = [args[0]]
        elif func in _BUILDS_FROM_LISTS:
            parts = args[1] if func is Tensor.__getitem__ and isinstance(args[1], tuple) else args
            read = tensors_in([part for part in parts if isinstance(part, (list, tuple))])
        elif func in _SHAPED_BY_LAST_TENSOR:
            read = tensors_in(args[1:])
        elif func is Tensor.data_ptr:
            raise Unrecordable("a kernel is launched outside torch's dispatcher", "Register it with torch.library.")
        for tensor in read:
            self._on_read(tensor, func.__name__)
        self.only_checking = only_checking
        try:
            return func(*args, **kwargs)
        finally:
            self.only_checking = False


def _only_checks(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """`one_hot` checks its labels, and a distribution its arguments. A replay does without that."""
    if func is F.one_hot:
        return bool((args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0)
    if func is not Tensor.__bool__:
        return False
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next(frame for frame in callers if frame.f_code.co_name != "__torch_function__")
    return bool(caller.f_globals.get("__name__") == "torch.distributions.distribution")


def refuse_python_values(call: ExtraCall, draws: bool) -> None:
    """`draws` says whether the recording draws from torch's generator."""
    in_the_batch = "Draw with torch, or pass the value in the batch as a tensor."
    if call.python_draw is not None:
        raise Unrecordable("the step draws from Python's generator", in_the_batch, call.python_draw)
    if call.numpy_draw is not None:
        raise Unrecordable("the step draws from NumPy's generator", in_the_batch, call.numpy_draw)
    if call.clock is not None:
        raise Unrecordable("the step calls the clock", "Leave that out, and read trainer.timings.", call.clock)
    if draws and call.sets_generator is not None:
        why = "the step seeds or rewinds the generator, as activation checkpointing does around dropout,"
        raise Unrecordable(why, "Keep draws out of that part.", call.sets_generator)


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Libraries ask this before they branch on data, as Transformers does to drop a mask that masks nothing."""
    real, thread = torch.cuda.is_current_stream_capturing, threading.get_ident()
    torch.cuda.is_current_stream_capturing = lambda: threading.get_ident() == thread or real()
    try:
        yield
    finally:
        torch.cuda.is_current_stream_capturing = real
