"""Extra calls of a loss function on a few rows, which show how it depends on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.trainer.batches import Shard, take_rows
from abreast.trainer.extra_calls import ExtraCall
from abreast.trainer.losses.result import Result
from abreast.trainer.output import WholeBatch
from abreast.trainer.passes import EagerPass
from abreast.trainer.replicas.replica import Replica
from abreast.trainer.replicas.transfer import Gradients, move

MOST_ROWS = 8


class Probe:
    """Runs rows on a scratch replica, in full precision, with constant draws and no batch statistics."""

    def __init__(self, like: EagerPass, scratch: Replica, batch: Shard) -> None:
        self._like, self._scratch, self._batch = like, scratch, batch.batch
        assert batch.rows is not None and like.shard.rows is not None
        count = min(batch.rows, max(like.shard.rows, 4), MOST_ROWS)  # About a shard at most, so that it fits.
        spread = [round(index * (batch.rows - 1) / max(count - 1, 1)) for index in range(count)]
        # A part is one row twice, since losses often squeeze a lone row or fail on it. Either may happen to be average.
        self.rows = rows = [spread[0], *spread, spread[-1]] + spread[-1:] * (count == 1)
        self.splits = [rows[:2], rows[2:]], [rows[:-2], rows[-2:]]
        sizes = [p.element_size() for p in scratch.parameters if p.is_floating_point()]
        # GPUs convolve in TF32, and pick kernels by batch size.
        self.tolerance = {2: 0.1, 8: 1e-6}.get(min(sizes, default=4), 1e-2 if scratch.device.type == "cuda" else 1e-3)

    def run(self, rows: list[int]) -> tuple[Result | WholeBatch, Gradients]:
        self._scratch.refresh()
        shard = Shard(move(take_rows(self._batch, rows), self._scratch.device), len(rows))
        run = EagerPass(self._like.loss, self._like.loss_fn, self._scratch, shard)
        with ExtraCall(self._scratch.device), _ConstantDraws(), _NoBatchStatistics():
            result = run.forward()
            if isinstance(result, WholeBatch):
                return result, []
            return result.weighed(len(rows), alone=False), run.backward(1.0) if run.loss.training else []

    def reorderings(self) -> list[list[int]]:
        """A loss that changes under one of these mixes rows, or draws noise, in a way that cannot be judged."""
        rows = self.rows
        return [[rows[0], rows[2], rows[1], *rows[3:]], [*rows[1:], rows[0]], [*rows[::2], *rows[1::2]][::-1]]


def norm(tensors: Sequence[Tensor | None]) -> float:
    dense = [tensor.to_dense() for tensor in tensors if tensor is not None]
    return math.hypot(*(float(torch.linalg.vector_norm(t.float() if t.element_size() < 4 else t)) for t in dense))


def distance(these: Sequence[Tensor | None], those: Sequence[Tensor | None]) -> float:
    pairs = zip(these, those, strict=True)
    return math.hypot(*(norm([a, b] if a is None or b is None else [a.to_dense() - b.to_dense()]) for a, b in pairs))


class _NoBatchStatistics(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs.get("training"):
            features, mean, variance = args
            if mean is None:
                mean, variance = features.new_zeros(features.shape[1]), features.new_ones(features.shape[1])
            return func(features, mean, variance, **{**kwargs, "training": False})
        return func(*args, **(kwargs or {}))


class _ConstantDraws(TorchDispatchMode):
    """Makes every element of a draw the same, so that a row's noise does not depend on its place in the batch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        given = {**dict(zip(names, args)), **kwargs}
        name = func._schema.name.removeprefix("aten::").removesuffix("_").removesuffix("_like")
        given.update({key: 0.0 for key in ("dropout", "dropout_p") if key in given})
        if name == "native_dropout":
            given["p"] = 0.0
        if "generator" in given:
            given["generator"] = None  # The user's own must not move.
        result = func(*[given[key] for key in names[: len(args)]], **{key: given[key] for key in kwargs})
        if name == "randperm":
            return result.copy_(torch.arange(len(result)))
        if name == "bernoulli":
            return result.fill_(1)
        if name in ("rand", "randn", "randint", "random", "uniform", "exponential") or func is _NORMAL_IN_PLACE:
            return result.fill_(self._typical(name, dict(zip(names, args)) | kwargs))
        return result

    @staticmethod
    def _typical(name: str, given: dict[str, Any]) -> float:
        if name in ("randint", "random"):
            return given.get("low", given.get("from", 0))
        if name == "uniform":
            return 0.375 * given.get("from", 0.0) + 0.625 * given.get("to", 1.0)
        return given.get("mean", 0.0) + 0.625 * given.get("std", 1.0)


_NORMAL_IN_PLACE = torch.ops.aten.normal_.default
