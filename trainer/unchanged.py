"""A check, cheap enough for every batch, that some Python containers and tensors are as they were."""

import gc
from collections.abc import Iterable
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

_flags = attrgetter("requires_grad", "shape")


class Unchanged:
    """Calling it tells whether the containers hold the same objects, and the tensors lie where they lay.

    `gc.get_referents` lists what dicts, lists, sets, closure cells and objects with slots hold, in one call into C.
    A loop in Python over the same containers takes several times as long.
    """

    def __init__(self, containers: Iterable[Any], tensors: Iterable[Tensor] = ()) -> None:
        self._containers = tuple(containers)
        self._contents = gc.get_referents(*self._containers)
        self._tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        self._places = self._places_now()

    def __call__(self) -> bool:
        contents = gc.get_referents(*self._containers)
        same = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        return same and (not self._tensors or self._places_now() == self._places)

    def _places_now(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self._tensors), *map(_flags, self._tensors)]
