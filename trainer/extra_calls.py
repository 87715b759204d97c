"""Calls of the user's code that training itself does not need, and that must not move a generator."""

import gc
import os
import random
import sys
import sysconfig
import time
import traceback
from types import FrameType
from typing import Any

import numpy as np
import torch

from abreast.trainer.generators import undoing_draws

_NOT_THE_USERS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CLOCKS = {time.time, time.time_ns, time.perf_counter, time.perf_counter_ns, time.monotonic}


class ExtraCall:
    """A context that takes back this thread's draws, and notes where it drew or read the clock.

    Python's and NumPy's generators are rewound only if this thread used them, since fetches draw from them meanwhile.
    Each attribute is `None`, or says where that happened.
    """

    def __init__(self, device: torch.device) -> None:
        self._torch_draws = undoing_draws(device)
        self.python_draw: str | None = None
        self.numpy_draw: str | None = None
        self.clock: str | None = None
        self.sets_generator: str | None = None  # Torch's was seeded or rewound.

    def __enter__(self) -> "ExtraCall":
        self._torch_draws.__enter__()
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._profile: Any = sys.getprofile()
        self._collects = gc.isenabled()
        gc.disable()  # The collector's callbacks and finalisers are not the step's.
        sys.setprofile(self._note)
        return self

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(self._profile if callable(self._profile) else None)
        if hasattr(self._profile, "enable"):  # cProfile
            self._profile.enable()
        if self._collects:
            gc.enable()
        if self.python_draw is not None:
            random.setstate(self._python)
        if all(map(np.array_equal, np.random.get_state(), self._numpy)):
            self.numpy_draw = None
        elif self.numpy_draw is not None:
            np.random.set_state(self._numpy)
        self._torch_draws.__exit__(*error)

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            owner = getattr(called, "__self__", None)
            if type(owner) is torch.Generator and called.__name__ in ("manual_seed", "set_state", "seed"):
                self.sets_generator = where()
            elif isinstance(owner, random.Random) and _is_users_call(frame):
                self.python_draw = where()
            elif owner is time and called in _CLOCKS and _is_users_call(frame):
                self.clock = where()
        elif event == "call" and self.numpy_draw is None and _names_numpys_generator(frame):
            self.numpy_draw = where()


def where() -> str:
    """The innermost line being run that is not torch's, Python's or Abreast's, as " at file:line"."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((f" at {file}:{line}" for file, line in frames if _is_outside(file)), "")


def _names_numpys_generator(frame: FrameType) -> bool:
    """NumPy's own calls are not reported to a profiler, so the code that could make them stands in."""
    if frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        return False
    names = frame.f_code.co_names
    return not {"random", "rvs"}.isdisjoint(names) or any(
        value is np.random or (value is not None and value is vars(np.random).get(name))
        for name, value in zip(names, map(frame.f_globals.get, names))
    )


def _is_users_call(frame: FrameType | None) -> bool:
    """False for a call that torch, `logging` or an import makes for its own ends."""
    while frame and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    return frame is not None and _is_outside(frame.f_code.co_filename)


def _is_outside(file: str) -> bool:
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
    return not standard and not file.startswith(_NOT_THE_USERS)
