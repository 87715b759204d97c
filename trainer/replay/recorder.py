"""Writes down the operators that a pass runs, forward and backward, below autograd and autocast."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from abreast.trainer.replay.escapes import TensorReads, Unrecordable

aten = torch.ops.aten
Sources = frozenset[str] | None  # The outside tensors that a value is computed from. None: it varies by batch.


class Name(str):
    """A variable of the recording."""


def of_kind(kind: type, node: Any) -> list[Any]:
    """Everything of that kind in an operator's arguments or results. Torch's pytrees are far slower."""
    found = []
    for item in node.values() if type(node) is dict else node if isinstance(node, (list, tuple)) else (node,):
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += of_kind(kind, item)
    return found


def replaced(kind: type, fn: Callable[[Any], Any], node: Any) -> Any:
    """`node` with `fn` applied to everything of that kind in it."""
    if isinstance(node, (list, tuple)):
        return [item if type(item) is int else replaced(kind, fn, item) for item in node]
    if type(node) is dict:
        return {key: replaced(kind, fn, item) for key, item in node.items()}
    return fn(node) if isinstance(node, kind) else node


class Call(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: Any  # Shaped like the operator's result, with a Name for each new tensor.


@dataclass
class Recording:
    """A pass as two lists of calls. It refers to weights, buffers and other outside tensors, and copies none."""

    inputs: list[Name] = field(default_factory=list)
    forward: list[Call] = field(default_factory=list)
    outputs: list[Name] = field(default_factory=list)
    seed: Name | None = None
    backward: list[Call] = field(default_factory=list)
    gradients: list[Name | None] = field(default_factory=list)
    outside: dict[str, Tensor] = field(default_factory=dict)
    written: list[Tensor] = field(default_factory=list)  # Outside tensors that it changes, such as running statistics.
    generators: list[torch.Generator] = field(default_factory=list)  # The user's own.
    assumed: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Outside tensors that Python read, and values.
    draws: bool = False


class Recorder(TorchDispatchMode):
    """Fills in a `Recording` while the pass really runs. `undo` then takes back what the pass wrote outside itself."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.recording = Recording()
        self.reads = TensorReads(self._read)
        self.calls = self.recording.forward
        self._device = device
        self._names = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._sources: dict[StorageWeakRef, Sources] = {}
        self._own: set[StorageWeakRef] = set()  # Memory of the batch, and memory that the pass allocated.
        self._before: list[tuple[Tensor, Tensor]] = []
        self._generator_states: list[Tensor] = []
        self._was_read: dict[str, Unrecordable] = {}

    def add_input(self, tensor: Tensor) -> Name:
        self._own.add(_storage(tensor))
        self._sources[_storage(tensor)] = None
        return self._new_name(tensor)

    def name_of(self, tensor: Tensor) -> Name:
        if tensor in self._names:
            return self._names[tensor]
        if _storage(tensor) in self._own:
            raise Unrecordable("a tensor is rewrapped outside torch's operators", "Use it as it is, or detach() it.")
        if tensor.device != self._device:
            raise Unrecordable(f"the step uses a tensor on {tensor.device}", "Get it with trainer.local(tensor).")
        name = self._new_name(tensor)
        self.recording.outside[name] = tensor
        self._sources.setdefault(_storage(tensor), None if tensor.requires_grad else frozenset([name]))
        return name

    def finish(self) -> Recording:
        written = set(map(_storage, self.recording.written))
        for name, problem in self._was_read.items():
            tensor = self.recording.outside[name]
            if _storage(tensor) in written:
                raise problem
            self.recording.assumed.append((tensor, tensor.clone()))
        return self.recording

    def undo(self) -> None:
        for tensor, value in reversed(self._before):
            tensor.data.copy_(value)
        for generator, state in zip(self.recording.generators, self._generator_states):
            generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # A tensor made of Python's values. Each replay gets a copy of its own.
            literal, func = args[0], aten.clone.default
            self.recording.outside[self._new_name(literal)] = literal
            self._sources[_storage(literal)] = frozenset()
        tensors = of_kind(Tensor, (args, kwargs))
        named_args, named_kwargs = replaced(Tensor, self.name_of, (args, kwargs))
        if torch.Tag.data_dependent_output in func.tags:
            for tensor in () if self.reads.only_checking else tensors:
                self._read(tensor, "item")
            return func(*args, **kwargs)
        if torch.Tag.dynamic_output_shape in func.tags:
            for tensor in _shaping_tensors(func, args, kwargs):
                self._read(tensor, func._schema.name, "Keep the shape fixed, with torch.where or a product by a mask.")
        draws = _draws(func, args, kwargs)
        written = _written(func, args, kwargs)
        self._save(written, of_kind(torch.Generator, (args, kwargs)) if draws else [])

        result = func(*args, **kwargs)

        made = of_kind(Tensor, result)
        if draws and made[0].device != self._device:
            raise Unrecordable(f"the step draws on {made[0].device}", "Pass device= to the draw.")
        self.recording.draws |= draws
        self._pass_on_sources(tensors, written, made, draws)
        results = replaced(Tensor, lambda tensor: None if tensor in self._names else self._new_name(tensor), result)
        self.calls.append(Call(func, named_args, named_kwargs, results))
        return result

    def _new_name(self, tensor: Tensor) -> Name:
        name = self._names[tensor] = Name(f"t{next(self._numbers)}")
        return name

    def _save(self, written: list[Tensor], generators: list[torch.Generator]) -> None:
        for tensor in written:
            if _storage(tensor) not in self._own:
                self.recording.written.append(tensor.detach())
                self._before.append((tensor, tensor.clone()))
        for generator in generators:
            if all(generator._cdata != known._cdata for known in self.recording.generators):  # type: ignore[attr-defined]
                self.recording.generators.append(generator)
                self._generator_states.append(generator.get_state())

    def _pass_on_sources(self, inputs: list[Tensor], written: list[Tensor], made: list[Tensor], draws: bool) -> None:
        each = [self._sources.get(_storage(tensor)) for tensor in inputs]
        sources = None if draws or None in each else frozenset().union(*filter(None, each))
        for storage in [_storage(tensor) for tensor in made if tensor not in self._names]:
            if storage not in self._sources:
                self._own.add(storage)
                self._sources[storage] = sources
        self._sources.update(dict.fromkeys(map(_storage, written), sources))

    def _read(self, tensor: Tensor, how: str, fix: str = "Keep it a tensor, and branch with torch.where.") -> None:
        """Python may see a value that is the same for every batch, such as whether a fixed mask is causal."""
        self.name_of(tensor)
        problem = Unrecordable(f"the step depends on a tensor's values, through {how}", fix)
        sources = self._sources[_storage(tensor)]
        if sources is None:
            raise problem
        self._was_read.update(dict.fromkeys(sources, problem))


def _storage(tensor: Tensor) -> StorageWeakRef:
    if tensor.layout != torch.strided or tensor.is_nested or tensor._python_dispatch:  # type: ignore[attr-defined]
        raise Unrecordable("the step uses a sparse, nested or wrapped tensor", "Use plain dense ones.")
    return StorageWeakRef(tensor.untyped_storage())


def _given(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each argument of the operator's schema, with its value."""
    arguments = operator._schema.arguments
    return [*zip(arguments, args), *((a, kwargs.get(a.name, a.default_value)) for a in arguments[len(args) :])]


@functools.cache
def _may_write(operator: Any) -> bool:
    return operator._schema.is_mutable or any(a.name == "running_mean" for a in operator._schema.arguments)


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not _may_write(operator):
        return []
    given = _given(operator, args, kwargs)
    # The batch norms write their running statistics without saying so in their schemas.
    updates = "backward" not in operator.__name__ and any(a.name == "training" and value for a, value in given)
    values = [
        value
        for argument, value in given
        if (argument.alias_info and argument.alias_info.is_write) or (updates and argument.name.startswith("running_"))
    ]
    return of_kind(Tensor, values)


def _draws(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags or "backward" in operator.__name__:
        return False
    return all(value for argument, value in _given(operator, args, kwargs) if argument.name in ("dropout", "dropout_p"))


def _shaping_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values decide the shape of the operator's result."""
    if operator is aten.index.Tensor:
        return [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if kwargs.get("output_size") is not None:
        return []
    return [args[1]] if operator is aten.masked_select.default else [x for x in args if isinstance(x, Tensor)]
