"""Running means of losses and metrics that never make the host wait for a GPU until it asks."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.trainer.losses.result import Result
from abreast.trainer.losses.weights import unread

Term = tuple[str, Any, Any]  # A name, a value and its weight. Each of the last two is a number or a 0-d tensor.


def terms_of(result: Result) -> list[Term]:
    terms = [("loss", result.loss, unread(result.weight))]
    if result.metrics:
        weight = unread(result.metric_weight)
        for name, value in result.metrics.items():
            if name in ("loss", "epoch", "step"):
                raise ValueError(f"Output has a metric named {name!r}, a key that the history uses. Rename the metric.")
            terms.append((name, value, weight))
    return terms


class Means:
    """Sums are taken on the host, in order, so they do not depend on when they are read.

    Attributes:
        recent_loss: The mean over the batches that reached the host last.
    """

    def __init__(self) -> None:
        self.recent_loss: float | None = None
        self.waiting: list[Term] = []
        self._sent: deque[_Parcel] = deque()
        self._sums: dict[str, list[float]] = {}

    def collect(self, wait: bool = False) -> None:
        """Sends the waiting terms to the host, and adds those that have arrived."""
        if self.waiting:
            self._sent.append(_Parcel(self.waiting))
            self.waiting = []
        while self._sent and (wait or self._sent[0].has_arrived()):
            loss = loss_weight = 0.0
            for name, value, weight in self._sent.popleft().open():
                if weight:
                    sums = self._sums.setdefault(name, [0.0, 0.0])
                    sums[0] += value * weight
                    sums[1] += weight
                    if name == "loss":
                        loss, loss_weight = loss + value * weight, loss_weight + weight
            if loss_weight:
                self.recent_loss = loss / loss_weight

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        self.collect(wait=True)
        sums, self._sums = self._sums, {}
        return {name: total / weight for name, (total, weight) in sums.items()}

    def state_dict(self) -> dict[str, list[float]]:
        self.collect(wait=True)
        return {name: list(sums) for name, sums in self._sums.items()}

    def load_state_dict(self, state: Mapping[str, Sequence[float]]) -> None:
        self.take()
        self._sums = {name: list(sums) for name, sums in state.items()}


class _Parcel:
    """Terms on their way to the host. Those on a GPU travel in one copy, which is queued behind its work."""

    def __init__(self, terms: list[Term]) -> None:
        self._terms = terms
        self._copy, self._event = torch.empty(0), None
        if remote := [number for _, *numbers in terms for number in numbers if _is_remote(number)]:
            device = remote[0].device
            self._copy = torch.stack([number.to(device) for number in remote]).to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def open(self) -> list[tuple[str, float, float]]:
        if self._event is None:
            return [(name, float(value), float(weight)) for name, value, weight in self._terms]
        self._event.synchronize()
        copied = iter(self._copy.tolist())

        def read(number: Any) -> float:
            return float(next(copied) if _is_remote(number) else number)

        return [(name, read(value), read(weight)) for name, value, weight in self._terms]


def _is_remote(number: Any) -> bool:
    return isinstance(number, Tensor) and number.is_cuda
