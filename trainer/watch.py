"""Finds every Python value that a model or a loss function can read, and notices when one changes."""

import argparse
import collections
import functools
import gc
import io
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterator
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.weak import WeakIdKeyDictionary

from abreast.trainer.batches import PLAIN
from abreast.trainer.unchanged import Unchanged

# Each watched value costs about 25 ns a batch, and an array its comparison. A 200-module model has about 6,000 values.
MOST_VALUES = 200_000
MOST_ARRAY_BYTES = 2**20

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_STANDARD_HOLDERS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.ChainMap)
_serials = WeakIdKeyDictionary()  # A tensor's id and address both come back once it is freed. Its serial does not.
_next_serial = itertools.count().__next__


class Watch:
    """A snapshot of what `root` reaches: attributes, items, closures, and the globals and classes of the user's code.

    Attributes:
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
        self._names: list[str] = []
        self._values: list[str] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        self._lookups: list[Callable[[], Any]] = []  # Their results are compared by identity,
        self._readings: list[Callable[[], Any]] = []  # and these by value.
        self._words: set[str] = set()  # The names in the user's code.
        self._namespaces: dict[int, tuple[str, Any, set[str]]] = {}  # Of these, only what the code names is watched.
        self._queue = collections.deque([(name, root)])
        while self._queue and len(self._values) < MOST_VALUES:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._visit_named_attributes()
        if self._queue:
            self.blind_spot = f"{name} reaches over {MOST_VALUES:,} Python values, such as {self._queue[0][0]}"
        self.digest = hash(tuple(self._values))
        self._same_contents = Unchanged(self._containers, self._tensors)
        self._found = [lookup() for lookup in self._lookups]
        self._read = [reading() for reading in self._readings]

    def unchanged(self) -> bool:
        return (
            all(map(is_, [lookup() for lookup in self._lookups], self._found))
            and self._same_contents()
            and [reading() for reading in self._readings] == self._read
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
            self._values.append(self._open(name, value))

    def _open(self, name: str, value: Any) -> str:
        """Queues what `value` holds, and describes `value` itself."""
        if isinstance(value, Tensor):
            self._tensors.append(value)
            place = (value.data_ptr(), value.stride()) if value.layout == torch.strided else None
            return f"tensor {_serials.setdefault(value, _next_serial())} {value.requires_grad} {value.shape} {place}"
        if isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
            self._containers.append(value)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._queue.extend((f"{name}[{key!r}]", item) for key, item in itertools.islice(items, MOST_VALUES))
            if type(value).__module__ not in ("builtins", "collections") and hasattr(value, "__dict__"):
                self._open_object(name, value)
            return f"{id(type(value))} {list(value) if isinstance(value, dict) else len(value)}"
        if isinstance(value, np.ndarray) and value.nbytes > MOST_ARRAY_BYTES:
            self.blind_spot = f"{name} is a NumPy array of over {MOST_ARRAY_BYTES // 2**20} MiB"
        elif reading := _reading(value):
            self._readings.append(reading)
            return f"reading {hash(reading())}"
        elif isinstance(value, types.FunctionType):
            self._open_function(name, value)
            return f"function {id(value.__code__)}"
        elif isinstance(value, (types.MethodType, functools.partial, property, staticmethod, classmethod)):
            self._queue.extend((name, part) for part in gc.get_referents(value) if not isinstance(part, type))
            return type(value).__name__
        elif isinstance(value, types.CellType):
            self._containers.append(value)
            self._queue.extend((name, content) for content in gc.get_referents(value))
            return "cell"
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                self._containers += gc.get_referents(vars(value))
                self._queue.extend((value.__name__, base) for base in value.__bases__)
                self._queue.extend((f"{value.__name__}.{key}", part) for key, part in vars(value).items() if _runs(key))
        elif isinstance(value, types.ModuleType):
            if self._is_users(value.__name__):
                self._namespaces[id(value)] = name, value, set()
        elif isinstance(value, torch.Generator):
            self.reaches_a_generator = True
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.blind_spot = f"{name} is an iterator"
        elif (package := type(value).__module__.partition(".")[0]) == "abreast":
            self._namespaces[id(value)] = name, value, set()
        elif isinstance(value, _STANDARD_HOLDERS) or not (
            package in sys.stdlib_module_names or isinstance(value, (Dataset, DataLoader))
        ):
            self._open_object(name, value)
            if isinstance(value, nn.Module):
                self.modules.append(value)
            if self._containers[-1] is not value:
                return f"instance {id(type(value))}"
        return f"object {id(value)}"

    def _open_object(self, name: str, value: Any) -> None:
        self._queue.append((name, type(value)))
        if hasattr(value, "__dict__"):
            self._containers.append(vars(value))
            for key, part in vars(value).items():
                self._queue.append((name if key in ("_modules", "_parameters", "_buffers") else f"{name}.{key}", part))
        else:
            self._containers.append(value)
            self._queue.extend((name, part) for part in gc.get_referents(value))

    def _open_function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or ())
        if not self._is_users(function.__globals__.get("__name__", "")):
            # A library's decorator holds the user's function in its closure.
            self._queue.extend((name, cell) for _, cell in cells)
            return
        self._queue.extend(cells)
        self._queue.extend((f"a default of {name}", part) for part in (function.__defaults__, function.__kwdefaults__))
        self._containers.append(vars(function))
        self._queue.extend((f"{name}.{key}", part) for key, part in vars(function).items())
        words = _words(code)
        self._words |= words
        for word in sorted(words & function.__globals__.keys()):
            self._lookups.append(functools.partial(function.__globals__.get, word))
            self._queue.append((word, function.__globals__[word]))

    def _visit_named_attributes(self) -> None:
        for name, owner, done in self._namespaces.values():
            for word in sorted(self._words - done):
                done.add(word)
                if not word.startswith("__") and not isinstance(getattr(owner, word, self._visit), types.MethodType):
                    self._lookups.append(functools.partial(getattr, owner, word, None))
                    self._queue.append((f"{name}.{word}", getattr(owner, word)))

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
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return lambda: (value.get_state()[1].tobytes(), value.get_state()[2:])  # type: ignore[literal-required, index]
    return value.getstate if type(value) is random.Random else None


def _runs(attribute: str) -> bool:
    """Whether a class attribute can take part in a step."""
    return not attribute.startswith("__") or attribute in ("__call__", "__getattr__", "__getitem__")


def _words(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_words(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
