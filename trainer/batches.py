"""Splits a batch by rows, and joins per-row outputs.

A top-level tuple or list is fields, and a list inside it is rows. So is a tuple of strings, which is how torch
collates them. 0-d tensors, numbers, strings and `None` go to every shard.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast.dataset.shards import Shards, shard_sizes
from abreast.trainer.nested import children, keys, rebuilt

PLAIN = (type(None), Number, str, bytes, Enum, PurePath, np.generic, torch.dtype, torch.device, range)
_SPLIT_IT_YOURSELF = (
    "Split it yourself and pass Shards([part, ...]), or let RandomAccessDataset(..., collate_per_device=True) do so."
)


class Shard(NamedTuple):
    batch: Any
    rows: int | None  # None: the fields disagree, so the loss has to say what it weighs.


def split(batch: Any, devices: int, fewest_rows: int = 1) -> list[Shard]:
    """At most one shard for each device, or the parts of a `Shards`."""
    if isinstance(batch, Shards):
        shards = [Shard(part, count) for part, count in zip(batch, _rows_of_parts(batch)) if count != 0]
    else:
        count = count_rows(batch)
        shards = [] if count == 0 else [Shard(batch, count)] if devices == 1 else _cut(batch, devices, fewest_rows)
    if not shards:
        raise ValueError("The batch is empty: it has no rows. Leave it out of the loop.")
    return shards


def count_rows(batch: Any) -> int | None:
    """The number of rows that all fields agree on, or `None`."""
    if isinstance(batch, Shards):
        parts = _rows_of_parts(batch)
        return None if None in parts else sum(filter(None, parts))
    counts = set(map(_length, _row_fields(batch)))
    if not counts:
        return 0 if batch is None or children(batch) == [] else None
    return counts.pop() if len(counts) == 1 else None


def take_rows(batch: Any, rows: list[int]) -> Any:
    """A copy of the given rows of `batch`."""

    def take(field: Any) -> list[Any]:
        return [type(field)(field[row] for row in rows) if isinstance(field, (list, tuple)) else field[rows]]

    return _distribute(batch, take, 1)[0]


def join(parts: Sequence[Any], rows: Sequence[int | None], device: torch.device, top: bool = True) -> Any:
    """The parts' outputs as one, in row order."""
    first = parts[0]
    if isinstance(first, Tensor):
        if first.dim() == 0:
            raise ValueError("Outputs are per row, but one is 0-d. Return it in Output(metrics={...}) instead.")
        if any(part.shape[1:] != first.shape[1:] for part in parts):
            shapes = sorted({tuple(part.shape) for part in parts})
            raise ValueError(f"Cannot join outputs of shapes {shapes}. Pad them, or return a list with one per row.")
        return torch.cat([part.to(device) for part in parts])
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if _is_rows(first) and not (top and all(map(_is_fields, parts, rows))):
        return type(first)(row for part in parts for row in part)
    values = [children(part) for part in parts]
    if values[0] is None:
        return first
    return rebuilt(first, [join(field, rows, device, top=False) for field in zip(*values, strict=True)])


def _rows_of_parts(batch: Shards) -> Sequence[int | None]:
    return list(map(count_rows, batch)) if batch.rows is None else batch.rows


def _cut(batch: Any, devices: int, fewest_rows: int) -> list[Shard]:
    fields = _row_fields(batch)
    for field in fields:
        if not isinstance(field, (Tensor, np.ndarray, list, tuple)) or isinstance(field, PackedSequence):
            raise TypeError(f"A {type(field).__name__} in the batch cannot be split by rows. {_SPLIT_IT_YOURSELF}")
    if len({len(field) for field in fields}) != 1:
        raise ValueError(
            f"The batch cannot be split by rows: its fields must agree on their count, and have {_describe(batch)}. "
            f"Inside a batch, a list holds rows and a tuple holds fields. {_SPLIT_IT_YOURSELF}"
        )
    sizes = shard_sizes(len(fields[0]), devices, fewest_rows)

    def cut(field: Any) -> Sequence[Any]:
        if isinstance(field, Tensor) and field.layout == torch.strided:
            # These views have their own version counters, so one shard's in-place edit does not fail another's.
            return torch.unsafe_split_with_sizes(field, sizes)
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        if isinstance(field, Tensor):
            return [field.to_sparse_coo().narrow_copy(0, start, size) for start, size in zip(starts, sizes)]
        return [field[start : start + size] for start, size in zip(starts, sizes)]

    return list(map(Shard, _distribute(batch, cut, len(sizes)), sizes))


def _distribute(node: Any, cut: Callable[[Any], Sequence[Any]], count: int, top: bool = True) -> Sequence[Any]:
    values = _fields(node, top)
    if values is None:
        return cut(node) if _has_rows(node) else [node] * count
    parts = [_distribute(value, cut, count, top=False) for value in values]
    return [rebuilt(node, [part[index] for part in parts]) for index in range(count)]


def _row_fields(node: Any, top: bool = True) -> list[Any]:
    values = _fields(node, top)
    if values is None:
        return [node] if _has_rows(node) else []
    fields: list[Any] = []
    for value in values:
        fields += [value] if type(value) is Tensor and value.ndim else _row_fields(value, top=False)
    return fields


def _fields(node: Any, top: bool) -> list[Any] | None:
    return None if isinstance(node, Tensor) or (not top and _is_rows(node)) else children(node)


def _has_rows(leaf: Any) -> bool:
    return leaf.ndim > 0 if isinstance(leaf, (Tensor, np.ndarray)) else not isinstance(leaf, PLAIN)


def _is_rows(node: Any) -> bool:
    return isinstance(node, list) or (type(node) is tuple and bool(node) and all(isinstance(x, str) for x in node))


def _is_fields(outputs: Sequence[Any], rows: int | None) -> bool:
    """Tells `[logits, labels]` from a list with an item for each row."""
    return bool(outputs) and all(
        isinstance(item, Tensor) and (len(outputs) != rows or item.shape[:1] == (rows,)) for item in outputs
    )


def _length(field: Any) -> int | None:
    if isinstance(field, (Tensor, np.ndarray)):
        return field.shape[0]
    if isinstance(field, PackedSequence):
        return int(field.batch_sizes[0])
    return len(field) if isinstance(field, (list, tuple)) else None


def _describe(node: Any, top: bool = True) -> Any:
    values = _fields(node, top)
    if values is None:
        return _length(node) if _has_rows(node) else None
    return {key: _describe(value, top=False) for key, value in zip(keys(node), values)}
