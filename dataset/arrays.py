"""A source made of arrays that have the same rows."""

import operator
from typing import Any

import numpy as np
import torch

from abreast.dataset.checks import Rows
from abreast.dataset.columns import Column, NumpyColumn, TensorColumn, from_pandas


def as_column(array: Any) -> Column:
    if isinstance(array, Column):
        return array
    if getattr(array, "shape", None) == ():
        raise TypeError(f"{array!r} is a single value: pass an array with one entry for each row.")
    if isinstance(array, torch.Tensor):
        return TensorColumn(array)
    if isinstance(array, np.ndarray):
        return NumpyColumn(array)
    if hasattr(array, "iloc"):
        return NumpyColumn(from_pandas(array))
    raise TypeError(f"Arrays cannot read a {type(array).__name__}.")


class Arrays:
    """Arrays with the same number of rows, read a whole batch at a time.

    `Arrays(x, y)` gives tuples of tensors, and `Arrays(x=x, y=y)` gives dicts. An array is a tensor, a NumPy array or
    memory map, a pandas series or data frame, a SciPy sparse matrix, a zarr or HDF5 array, a sparse matrix as AnnData
    stores it, or a `Concatenated` of these. Types are kept, and strings come as lists.
    """

    thread_safe = True

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if bool(arrays) == bool(named):
            raise TypeError("Pass at least one array, and either name all or none: Arrays(x, y) or Arrays(x=x, y=y).")
        self._names = list(named)
        self.columns = [as_column(array) for array in arrays or named.values()]
        lengths = [len(column) for column in self.columns]
        if len(set(lengths)) > 1:
            shown = dict(zip(named, lengths)) or lengths
            raise ValueError(f"The arrays have unequal lengths, {shown}: each needs one entry for each row.")
        self.in_memory = all(column.in_memory for column in self.columns)
        self.row_bytes = sum(column.row_bytes for column in self.columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: int) -> Any:
        rows = np.array([range(len(self))[operator.index(row)]])
        return self._pack([column.batch(rows)[0] for column in self.columns])

    def read_batch(self, indices: Any) -> Any:
        rows = np.ascontiguousarray(indices, dtype=np.int64)
        return self._pack([column.batch(rows) for column in self.columns])

    def load(self, rows: Rows) -> "Arrays":
        """A copy of these rows in memory."""
        columns = [column.load(rows) for column in self.columns]
        return Arrays(**dict(zip(self._names, columns))) if self._names else Arrays(*columns)

    def _pack(self, values: list[Any]) -> Any:
        return dict(zip(self._names, values)) if self._names else tuple(values)
