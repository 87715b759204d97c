"""What a loss function may return besides a scalar."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Output:
    """A loss with what belongs to it. A loss function returns one for a shard, and `train_batch` one for the batch.

    Attributes:
        loss: A scalar mean.
        weight: What the mean divides by, such as the unmasked tokens. By default the row count, or the denominator
            of a cross-entropy or NLL mean.
        metrics: Scalar means, averaged by the stated weight, else by the labels not ignored, else by rows.
        outputs: Per-row tensors, alone or in a tuple or dict, joined in row order.
    """

    loss: Tensor
    weight: float | Tensor | None = None
    metrics: Mapping[str, Any] | None = None
    outputs: Any = None


class WholeBatch:
    """A loss that needs all rows at once: `fn(*tensors)`, with each tensor joined over the shards.

    A tensor has the shard's rows, or is 0-d. A 0-d sum over rows is summed over the shards, and one that does not
    depend on the rows, such as a learned temperature, is passed as it is. `fn` returns a scalar or an `Output`.
    """

    def __init__(self, fn: Callable[..., Tensor | Output], *tensors: Tensor) -> None:
        self.fn = fn
        self.tensors = tensors


LossFn = Callable[[Any, Any], Tensor | Output | WholeBatch]
