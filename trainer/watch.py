"""Finds every Python value that a model or a loss function can read, and notices when one changes."""

import array
import collections
import ctypes
import functools
import gc
import io
import itertools
import logging
import pickle
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from operator import call, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.weak import WeakIdKeyDictionary

from abreast.trainer.batches import PLAIN
from abreast.trainer.unchanged import Unchanged

# A watched value costs about 25 ns a batch, and an array its comparison. A 200-module model has about 6,000 values.
MOST_VALUES = 200_000
MOST_ARRAY_BYTES = 2**20

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NO_PART_OF_A_STEP = ("logging", "concurrent", "io", "_io", "typing")  # Their objects reach much, and change.
_IMPLIED_WORDS = frozenset({"__call__", "__getattr__", "__getitem__", "__len__", "__float__", "__mul__", "__rmul__"})
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "asdict", "attrgetter"})
_serials = WeakIdKeyDictionary()  # A tensor's id and address both come back once it is freed. Its serial does not.
_next_serial = itertools.count().__next__


class Watch:
    """A snapshot of what `root` reaches: attributes, items, closures, and the globals and classes of the user's code.

    Of a Python module, a trainer, a data set, a class's methods and a method's `self`, it reaches only what that code
    names. So the counters and logs of a loop that lives beside the loss function are not taken for part of the step.

    Attributes:
        again: Takes a new snapshot of the same root.
        digest: Equal for two snapshots in which every value is equal.
        modules: The `nn.Module`s that were reached.
        reaches_a_generator: Whether a `torch.Generator` was.
        blind_spot: Something that was reached and cannot be watched, or `None`.
    """

    def __init__(self, root: Any, name: str, skip: Collection[int] = (), package: str = "") -> None:
        """`skip` has the ids of objects that are watched elsewhere. `package` is the user's even if it is installed."""
        self.root = root
        self.modules: list[nn.Module] = []
        self.reaches_a_generator = False
        self.blind_spot: str | None = None
        self._skip, self._package = skip, package
        self.again = functools.partial(Watch, root, name, skip, package)
        self._names: list[str] = []
        self._values: list[str] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        self._lookups: list[Callable[[], Any]] = []  # Their results are compared by identity,
        self._readings: list[Callable[[], Any]] = []  # and these by value.
        self._words = set(_IMPLIED_WORDS)  # The names in the user's code.
        self._unnamed: list[tuple[str, Callable[[str], Any], set[str]]] = []  # Attributes that no code has named yet.
        self._queue = collections.deque([(name, root)])
        while self._queue and len(self._values) < MOST_VALUES:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._queue_named_attributes()
        if self._queue:
            self.blind_spot = f"{name} reaches over {MOST_VALUES:,} Python values"
        self.digest = hash(tuple(self._values))
        self._same_contents = Unchanged(self._containers, self._tensors)
        self._found = list(map(call, self._lookups))
        self._read = list(map(call, self._readings))

    def unchanged(self) -> bool:
        return (
            all(map(is_, map(call, self._lookups), self._found))
            and self._same_contents()
            and list(map(call, self._readings)) == self._read
        )

    def difference(self, other: "Watch") -> str | None:
        """The name of the first value that differs."""
        return next((name for name, a, b in zip(self._names, self._values, other._values) if a != b), None)

    def _visit(self, name: str, value: Any) -> None:
        self._names.append(name)
        if isinstance(value, PLAIN):
            self._values.append(repr(value))
        elif id(value) in self._skip:
            self._values.append(f"elsewhere {id(value)}")
        elif id(value) in self._seen:
            self._values.append(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._values), value
            self._values.append(self._open_data(name, value) or self._open_code(name, value) or self._open(name, value))

    # Each of the next three queues what a value of its kinds holds, and describes the value itself.

    def _open_data(self, name: str, value: Any) -> str | None:
        if isinstance(value, Tensor):
            self._tensors.append(value)
            place = (value.data_ptr(), value.stride()) if value.layout == torch.strided else None
            return f"tensor {_serials.setdefault(value, _next_serial())} {value.requires_grad} {value.shape} {place}"
        if isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
            self._containers.append(value)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._queue.extend((f"{name}[{key!r}]", item) for key, item in itertools.islice(items, MOST_VALUES))
            if type(value).__module__ not in ("builtins", "collections") and hasattr(value, "__dict__"):
                self._queue_attributes(name, value)
            return f"{id(type(value))} {list(value) if isinstance(value, dict) else len(value)}"
        if isinstance(value, np.ndarray) and value.nbytes > MOST_ARRAY_BYTES:
            self.blind_spot = f"{name} is a NumPy array of over {MOST_ARRAY_BYTES // 2**20} MiB"
            return "large array"
        if reading := _reading(value):
            self._readings.append(reading)
            return f"reading {hash(reading())}"
        return None

    def _open_code(self, name: str, value: Any) -> str | None:
        if isinstance(value, types.FunctionType):
            self._queue_function(name, value)
            return f"function {id(value.__code__)}"
        if isinstance(value, types.MethodType):
            self._queue.extend([("self", value.__self__), (name, value.__func__)])
        elif isinstance(value, (types.CellType, functools.partial, property, staticmethod, classmethod)):
            self._containers.append(value)
            self._queue.extend((name, part) for part in gc.get_referents(value))
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                self._queue_class(value)
            return f"class {id(value)}"
        elif isinstance(value, types.ModuleType):
            if self._is_users(value.__name__):
                self._await_names(name, vars(value))
            return f"module {id(value)}"
        else:
            return None
        return type(value).__name__

    def _open(self, name: str, value: Any) -> str:
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, torch.Generator):
            self.reaches_a_generator = True
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.blind_spot = f"{name} is an iterator"
        elif package == "abreast":
            public = {word for word in dir(value) if word[0] != "_" and not callable(getattr(type(value), word, None))}
            self._unnamed.append((name, functools.partial(getattr, value), public))
        elif package in _NO_PART_OF_A_STEP or isinstance(value, (logging.Logger, threading.Thread, io.IOBase)):
            pass
        elif hasattr(value, "__dict__") and (
            isinstance(value, (Dataset, DataLoader)) or (name == "self" and self._is_wholly_users(type(value)))
        ):
            self._queue.append((name, type(value)))
            self._await_names(name, vars(value))
        else:
            self._queue_attributes(name, value)
            if isinstance(value, nn.Module):
                self.modules.append(value)
            if hasattr(value, "__dict__"):
                return f"instance {id(type(value))}"
        return f"object {id(value)}"

    def _queue_attributes(self, name: str, value: Any) -> None:
        self._queue.append((name, type(value)))
        if hasattr(value, "__dict__"):
            self._containers.append(vars(value))
            self._queue.extend((f"{name}.{key}", part) for key, part in vars(value).items())
        if not hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self._containers.append(value)
            self._queue.extend((name, part) for part in gc.get_referents(value))

    def _queue_class(self, kind: type) -> None:
        self._containers += gc.get_referents(vars(kind))
        self._queue.extend((kind.__name__, base) for base in kind.__bases__)
        parts = {key: part for key, part in vars(kind).items() if not key.startswith("__") or key in _IMPLIED_WORDS}
        # A library's base class may call any method that the user overrides.
        methods = {key for key, part in parts.items() if callable(part) and self._is_wholly_users(kind)}
        self._await_names(kind.__name__, vars(kind), methods)
        self._queue.extend((f"{kind.__name__}.{key}", part) for key, part in parts.items() if key not in methods)

    def _queue_function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        self._queue.extend(zip(code.co_freevars, function.__closure__ or ()))  # In a library's decorator too.
        if not self._is_users(function.__globals__.get("__name__", "")):
            return
        self._queue.extend((f"a default of {name}", part) for part in (function.__defaults__, function.__kwdefaults__))
        self._queue.append((name, vars(function)))
        self._containers.append(function)  # A notebook's autoreload replaces its code.
        words = _words(code)
        self._words |= words
        for word in sorted(words & function.__globals__.keys()):
            self._look_up(word, function.__globals__.get, word)

    def _await_names(self, name: str, table: Mapping[str, Any], keys: Iterable[str] | None = None) -> None:
        self._unnamed.append((name, table.get, {key for key in table if key[:2] != "__"} if keys is None else {*keys}))

    def _queue_named_attributes(self) -> None:
        for name, get, unnamed in self._unnamed:
            named = unnamed & self._words if _ANY_ATTRIBUTE.isdisjoint(self._words) else set(unnamed)
            unnamed -= named
            for word in sorted(named):
                self._look_up(f"{name}.{word}", get, word)

    def _look_up(self, name: str, get: Callable[[str], Any], word: str) -> None:
        self._lookups.append(functools.partial(get, word))
        self._queue.append((name, get(word)))

    def _is_wholly_users(self, kind: type) -> bool:
        return all(self._is_users(base.__module__) for base in kind.__mro__[:-1])

    def _is_users(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names or package in ("abreast", "torch"):
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return package == self._package or not (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file)


def _reading(value: Any) -> Callable[[], Any] | None:
    """A way to read an object whose state is not made of Python objects."""
    if isinstance(value, np.ndarray):
        return lambda: (value.shape, value.dtype, value.tobytes())
    if isinstance(value, (bytearray, array.array, ctypes._SimpleCData, ctypes.Array)):
        return lambda: bytes(value)
    if isinstance(value, (np.random.Generator, np.random.RandomState)):
        return lambda: pickle.dumps(value)
    return value.getstate if type(value) is random.Random else None


def _words(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_words(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
