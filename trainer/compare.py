"""Sizes of, and distances between, lists of tensors such as gradients. `None` counts as zero."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_ELEMENTS = 2**16


def sampled(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A copy of evenly spread elements of each, so that comparing a large model's gradients takes little memory."""

    def sample(tensor: Tensor) -> Tensor:
        elements = tensor.detach().to_dense().flatten()[:: tensor.numel() // _MOST_ELEMENTS | 1]
        return elements.to(torch.promote_types(elements.dtype, torch.float64), copy=True)

    return [None if tensor is None else sample(tensor) for tensor in tensors]


def norm(tensors: Sequence[Tensor | None]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor)) for tensor in tensors if tensor is not None))


def distance(these: Sequence[Tensor | None], those: Sequence[Tensor | None]) -> float:
    return math.hypot(*(norm([a, b] if a is None or b is None else [a - b]) for a, b in zip(these, those, strict=True)))
