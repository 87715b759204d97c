"""Fetches on torch's own worker processes, for sources that are heavy in Python."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from abreast.dataset.checks import Rows
from abreast.dataset.prefetch import Batches
from abreast.dataset.reading import Reader


@dataclass
class _Batches(Dataset[Any]):
    """A data set whose items are whole batches, each seeded alike on whichever worker reads it."""

    reader: Reader

    def __getitem__(self, request: tuple[Rows, int]) -> Any:
        rows, seed = request
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
        return self.reader.fetch(rows, seed)


def _unchanged(batch: Any) -> Any:
    return batch


def fetch_in_processes(reader: Reader, requests: Iterable[tuple[Rows, int]], processes: int, ahead: int) -> Batches:
    """The workers last for one pass, so each pass sees the source as it is then."""
    yield from DataLoader(
        _Batches(replace(reader, pin_memory=False)),
        batch_size=None,
        sampler=requests,
        num_workers=processes,
        collate_fn=_unchanged,
        pin_memory=reader.pin_memory,
        prefetch_factor=max(1, ahead // processes),
        generator=torch.Generator(),  # Or it would draw from the global one.
    )
