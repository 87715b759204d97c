"""Refuses a loss whose shards' weighted mean is not the whole batch's loss."""

import math
from typing import NamedTuple

from abreast.trainer.compare import distance, norm
from abreast.trainer.losses.probe import Probe
from abreast.trainer.losses.result import Result
from abreast.trainer.replicas.transfer import Gradients, add_into

# A loss or gradient below this is a perfect fit, whose differences are rounding alone.
_NEGLIGIBLE = 1e-2


class _Measure(NamedTuple):
    loss: Gradients
    gradient: Gradients
    loss_size: float  # The sizes of what was added up, which set the rounding error.
    gradient_size: float


def check_split(probe: Probe) -> None:
    """Compares a few rows run whole and run in two parts. A loss that cannot be judged is accepted."""
    try:
        advice = _judge(probe)
    except Exception:  # It needs a fixed batch size, say, or more memory.
        return
    if advice:
        raise ValueError(
            f"The loss depends on how the batch is split, so several devices would not equal one. {advice}"
        )


def _judge(probe: Probe) -> str | None:
    whole = _measure(probe, [probe.rows])
    for parts in probe.splits:
        if not _agree(probe, whole, split := _measure(probe, parts)):
            break
    else:
        return None
    if not all(_agree(probe, whole, _measure(probe, [rows])) for rows in probe.reorderings()):
        return None
    # Fetch threads may have drawn from Python's or NumPy's generator in the middle of a call.
    if math.isfinite(split.loss_size + split.gradient_size) and not _agree(probe, split, _measure(probe, parts)):
        return None
    if _agree(probe, whole, _measure(probe, parts, summed=True)):
        return "It is a sum over rows: return the mean, or WholeBatch(torch.sum, per_row_losses)."
    return (
        "For a masked mean, return Output(loss, weight=mask.sum()). For a loss that compares rows, or has terms with "
        "different denominators, return WholeBatch(fn, *tensors)."
    )


def _measure(probe: Probe, parts: list[list[int]], summed: bool = False) -> _Measure:
    runs = [(result, gradient) for result, gradient in map(probe.run, parts) if isinstance(result, Result)]
    total = sum(float(result.weight) for result, _ in runs)
    losses: Gradients = []
    gradients: Gradients = []
    loss_size = gradient_size = 0.0
    for result, gradient in runs:
        if share := 1.0 if summed else float(result.weight) / total:
            loss_size += share * norm([result.loss])
            gradient_size += share * norm(gradient)
            add_into(losses, [result.loss * share])
            add_into(gradients, [None if part is None else part.mul_(share) for part in gradient])
    return _Measure(losses, gradients, loss_size, gradient_size)


def _agree(probe: Probe, a: _Measure, b: _Measure) -> bool:
    """False for NaN."""
    loss_limit = probe.tolerance * max(a.loss_size, b.loss_size, _NEGLIGIBLE)
    gradient_limit = probe.tolerance * max(a.gradient_size, b.gradient_size, _NEGLIGIBLE)
    return distance(a.loss, b.loss) < loss_limit and distance(a.gradient, b.gradient) < gradient_limit
