"""What the trainer asks of a strategy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from abreast.trainer.losses.result import Result
from abreast.trainer.losses.weights import PendingWeight, Weight
from abreast.trainer.output import LossFn


@dataclass(slots=True)
class Tally:
    """What the gradient sums stand for. They hold `scale * w / unit * gradient` of every shard of weight `w`.

    `unit` is the first batch's weight. So the sums neither overflow from a large weight nor, in a step of one batch,
    need dividing at all.
    """

    scale: float = 1.0
    weight: Weight = 0.0
    unit: Weight = 0.0

    def plus(self, weights: Sequence[Weight], rows: Sequence[int]) -> tuple["Tally", list[float]]:
        """Counts shards whose backward passes were seeded with `scale` times their share of `rows`.

        Returns the new tally, and the factor that each shard's gradient still lacks: 1 where weights go with rows.
        """
        if self.unit == 0 and len(weights) == 1 and isinstance(weights[0], PendingWeight):
            return Tally(self.scale, weights[0], weights[0]), [1.0]  # Whatever it is, so there is no need to wait.
        numbers, total_rows = list(map(float, weights)), sum(rows)
        unit = float(self.unit) or sum(numbers)
        factors = [number and number * total_rows / (unit * count) for number, count in zip(numbers, rows)]
        return Tally(self.scale, float(self.weight) + sum(numbers), unit), factors


class Engine(Protocol):
    """An engine only produces gradient sums. Dividing, unscaling, clipping and skipping are `update.py`'s."""

    replayed: int

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters whose `.grad` holds the sums."""

    def train(self, batch: Any, loss_fn: LossFn, tally: Tally) -> tuple[Result, Tally]:
        """Adds a batch to the sums. If it raises, the sums and the model are as they were."""

    def validate(self, batch: Any, loss_fn: LossFn) -> Result:
        """Runs a batch without gradients."""

    def reduce(self, tally: Tally) -> Tally:
        """Completes the sums, where other processes hold parts of them."""

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        """Steps the optimizers with the finished gradient."""

    def discard(self) -> None:
        """Drops the sums."""

    def model_state(self) -> dict[str, Any]:
        """The `state_dict` that the whole model would have on one device."""

    def load_model_state(self, state: Mapping[str, Any]) -> None:
        """Raises a `RuntimeError` if the names or shapes are not the model's."""

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The `state_dict` that the optimizer would have on one device."""

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Takes what `optimizer_state` gave, under any strategy."""
