"""Walks tuples, lists, mappings and dataclasses, and rebuilds them with their types."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def children(node: Any) -> list[Any] | None:
    """The values in a container, or `None` for anything else."""
    if isinstance(node, (tuple, list)):
        return None if isinstance(node, PackedSequence) else list(node)
    if node is None or isinstance(node, (Tensor, int, float, str, type)):
        return None
    if isinstance(node, Mapping):
        return list(node.values())
    if isinstance(node, SimpleNamespace) or dataclasses.is_dataclass(node):
        return [getattr(node, name) for name in keys(node)]
    return None


def keys(node: Any) -> list[Any]:
    """The key, attribute or position of each of `children(node)`."""
    if isinstance(node, (tuple, list)):
        return list(getattr(node, "_fields", range(len(node))))
    if isinstance(node, Mapping):
        return list(node)
    return list(vars(node)) if hasattr(node, "__dict__") else [field.name for field in dataclasses.fields(node)]


def rebuilt(node: Any, values: list[Any]) -> Any:
    """A container like `node` that holds `values` in place of its children."""
    kind = type(node)
    if isinstance(node, (tuple, list)):
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    if kind is dict or (isinstance(node, Mapping) and not isinstance(node, MutableMapping)):
        return kind(dict(zip(node, values)))
    result = copy.copy(node)
    for key, value in zip(keys(node), values):
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # Frozen dataclasses too.
    return result


def map_leaves(fn: Callable[[Any], Any], node: Any) -> Any:
    """`node` with `fn` applied to everything in it that is not a container."""
    values = children(node)
    return fn(node) if values is None else rebuilt(node, [map_leaves(fn, value) for value in values])


def map_tensors(fn: Callable[[Tensor], Any], node: Any) -> Any:
    """`node` with `fn` applied to every tensor in it."""
    if isinstance(node, Tensor):
        return fn(node)
    values = children(node)
    return node if values is None else rebuilt(node, [map_tensors(fn, value) for value in values])


def tensors_in(node: Any) -> list[Tensor]:
    """Every tensor in `node`, in the order that `map_tensors` visits them."""
    if isinstance(node, Tensor):
        return [node]
    tensors = []
    for value in children(node) or ():
        tensors += [value] if isinstance(value, Tensor) else tensors_in(value)
    return tensors
