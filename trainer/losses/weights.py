"""The weight of a shard's mean, as a number on the host."""

import math

import torch
from torch import Tensor


class PendingWeight:
    """A weight on its way from a GPU. Reading it waits for the forward pass that made it, and for nothing later."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._host = tensor.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def __float__(self) -> float:
        self._copied.synchronize()
        return _valid(self._host.item())


Weight = float | PendingWeight


def read_weight(weight: float | Tensor) -> Weight:
    return PendingWeight(weight) if isinstance(weight, Tensor) and weight.is_cuda else _valid(weight)


def unread(weight: Weight) -> float | Tensor:
    """The weight as it can be had without waiting."""
    return weight.tensor if isinstance(weight, PendingWeight) else weight


def _valid(weight: float | Tensor) -> float:
    if not 0 <= (number := float(weight)) < math.inf:
        raise ValueError(f"The loss's weight is {number}. Make it what the mean divides by: finite, and not negative.")
    return number
