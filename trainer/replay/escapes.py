"""Catches what a recording of operators would miss: values that pass through Python."""

import gc
import os
import random
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast.trainer.nested import tensors_in

_NOT_THE_USERS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
}
_BUILDS_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.__getitem__}
_SHAPED_BY_LAST_TENSOR = {torch._pack_padded_sequence, torch.tensor_split, Tensor.tensor_split}
_CLOCKS = {time.time, time.time_ns, time.perf_counter, time.monotonic, os.urandom}


class Unrecordable(BaseException):  # Not an Exception, so that it passes through the user's handlers.
    """Says why a step cannot be recorded, and what to change."""

    def __init__(self, why: str, fix: str, where: str | None = None) -> None:
        where = _where() if where is None else where
        super().__init__(f"{why}{where}. {fix}")


class TensorReads(TorchFunctionMode):
    """Reports each tensor whose values Python is about to see."""

    def __init__(self, on_read: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self._on_read = on_read
        self.only_checking = False  # Inside a function that reads values just to validate them.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        read: list[Tensor] = []
        if func in _READS:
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
        self.only_checking = func is F.one_hot and (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0
        try:
            return func(*args, **kwargs)
        finally:
            self.only_checking = False


class PythonCalls:
    """While entered, notes this thread's calls of Python's and NumPy's generators, and of the clock."""

    def __init__(self) -> None:
        self.sets_generator: str | None = None  # Where torch's generator was seeded or rewound.
        self._problem: Unrecordable | None = None
        self._names_numpy: str | None = None

    def __enter__(self) -> "PythonCalls":
        self._numpy, self._profile = _numpy_state(), sys.getprofile()
        self._collects = gc.isenabled()
        gc.disable()  # The collector's callbacks and finalisers are not the step's.
        sys.setprofile(self._note)
        return self

    def __exit__(self, kind: Any, *error: object) -> None:
        sys.setprofile(None)
        if self._collects:
            gc.enable()
        if hasattr(self._profile, "enable"):  # cProfile
            self._profile.enable()  # type: ignore[union-attr]
        elif callable(self._profile):
            sys.setprofile(self._profile)
        if kind is None and self._problem:
            raise self._problem
        # NumPy's calls are not reported, and its state alone may have been moved by a fetch.
        if kind is None and self._names_numpy and _numpy_state() != self._numpy:
            raise Unrecordable("the step draws from NumPy's generator", "Use torch's.", self._names_numpy)

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            owner = getattr(called, "__self__", None)
            if isinstance(owner, torch.Generator) and called.__name__ in ("manual_seed", "set_state", "seed"):
                self.sets_generator = _where()
            elif (isinstance(owner, random.Random) or called in _CLOCKS) and not self._problem and _is_used(frame):
                why = "the step calls the clock" if called in _CLOCKS else "the step draws from Python's generator"
                self._problem = Unrecordable(why, "Draw with torch, or pass the value in the batch as a tensor.")
        elif event == "call" and not self._names_numpy and not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            for name in frame.f_code.co_names:
                value = frame.f_globals.get(name)
                draws = value is np.random or (value is np and "random" in frame.f_code.co_names)
                if draws or name == "rvs" or (callable(value) and value is getattr(np.random, name, None)):
                    self._names_numpy = _where()


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Libraries ask this before they branch on data, as Transformers does to drop a mask that masks nothing."""
    real, thread = torch.cuda.is_current_stream_capturing, threading.get_ident()
    torch.cuda.is_current_stream_capturing = lambda: threading.get_ident() == thread or real()
    try:
        yield
    finally:
        torch.cuda.is_current_stream_capturing = real


def _numpy_state() -> Any:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]


def _is_used(frame: FrameType | None) -> bool:
    """False for a call that torch, `logging` or an import makes for its own ends."""
    while frame and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    return frame is not None and _is_outside(frame.f_code.co_filename)


def _is_outside(file: str) -> bool:
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
    return not standard and not file.startswith(_NOT_THE_USERS)


def _where() -> str:
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((f" at {file}:{line}" for file, line in frames if _is_outside(file)), "")
