"""Proves a recording on a second batch, and plays it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast.trainer.batches import Shard
from abreast.trainer.compare import distance, norm, sampled
from abreast.trainer.generators import rewinding, undoing_draws
from abreast.trainer.losses.result import Result
from abreast.trainer.nested import map_tensors, tensors_in
from abreast.trainer.passes import EagerPass
from abreast.trainer.replay.cuda import Capturer, graphed
from abreast.trainer.replay.escapes import Unrecordable
from abreast.trainer.replay.program import Program, build
from abreast.trainer.replay.recorder import Recording
from abreast.trainer.replay.rehearsal import SEED, Rehearsal, rehearse
from abreast.trainer.replicas.replica import Replica
from abreast.trainer.replicas.transfer import Gradients, copy_into

_HOLE = torch.empty(0)  # Stands for each tensor of a result.


class Player:
    """A proven recording of one replica's pass."""

    def __init__(self, recording: Recording, run: EagerPass, compile: bool, capturer: Capturer | None) -> None:
        """Raises `Unrecordable` unless `recording`, made on an earlier batch, gives what `run` gives on this one."""
        expected = rehearse(run)
        self._recording, self._training = recording, run.loss.training
        self.lends = capturer is not None  # Its gradients are valid only until the next replay.
        self._template = map_tensors(lambda _: _HOLE, expected.result)
        self._is_flat = expected.result.metrics is None and expected.result.outputs is None
        self._seed, self._seed_value = torch.full_like(expected.result.loss, SEED), SEED
        inputs = tensors_in(run.shard.batch)
        self._prove(build(recording, "checking"), inputs, expected)
        self._program = build(recording, "compiled" if compile else "direct")
        with self._leaving_no_trace():
            if capturer:
                self._program = graphed(self._program, capturer, inputs, self._seed if self._training else None)
            elif compile:  # It warms up here, on one thread.
                self._run(self._program, inputs)
        if capturer and not compile:  # Compiled code draws and rounds in its own way.
            self._prove(self._program, inputs, expected)

    def holds(self) -> bool:
        """Whether the tensors that Python read during the recording still have those values."""
        return all(itertools.starmap(torch.equal, self._recording.assumed))

    def forward(self, batch: Any) -> tuple[Result, list[Tensor]]:
        outputs, saved = self._call(self._program.forward, *tensors_in(batch))
        fill = iter(outputs).__next__
        if self._is_flat:
            return Result._make([fill() if part is _HOLE else part for part in self._template]), saved
        return map_tensors(lambda _: fill(), self._template), saved

    def backward(self, saved: list[Tensor], seed: float) -> Gradients:
        if seed != self._seed_value:
            self._seed_value = seed
            self._seed.fill_(seed)
        return self._call(self._program.backward, saved, self._seed)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """No graph is built, but the CPU's LSTM keeps its workspace for backward only in grad mode."""
        if torch.is_grad_enabled() == self._training:
            return function(*arguments)
        with torch.set_grad_enabled(self._training):
            return function(*arguments)

    def _run(self, program: Program, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Gradients]:
        outputs, saved = program.forward(*map(_copy, inputs))
        return outputs, program.backward(saved, self._seed) if self._training else []

    def _prove(self, program: Program, inputs: Sequence[Tensor], expected: Rehearsal) -> None:
        with self._leaving_no_trace():
            outputs, gradients = self._run(program, inputs)
        wanted = tensors_in(expected.result)
        tolerance = 1e-5 if self._seed.is_cpu else 2e-2  # A GPU's atomic additions come in any order.
        groups = [([a], [b]) for a, b in zip(sampled(outputs), sampled(wanted))]
        groups.append((sampled(gradients), expected.gradients))
        if len(outputs) != len(wanted) or not all(_close(these, those, tolerance) for these, those in groups):
            raise Unrecordable(
                "a recording gave another result than the step itself on the next batch",
                "Compute with torch's operators alone, and pass what varies in the batch as tensors.",
                "",
            )

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        written, generators = self._recording.written, self._recording.generators
        values = list(map(_copy, written))
        try:
            with undoing_draws(self._seed.device), rewinding(generators), torch.set_grad_enabled(self._training):
                yield
        finally:
            copy_into(written, values)


class ReplayedPass:
    def __init__(self, player: Player, replica: Replica, shard: Shard) -> None:
        self._player, self.replica, self.shard = player, replica, shard

    def forward(self) -> Result:
        result, self._saved = self._player.forward(self.shard.batch)
        return result

    def graph(self) -> list[Any]:
        return []

    def backward(self, seed: Any) -> Gradients:
        return self._player.backward(self._saved, seed)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _close(these: Sequence[Tensor | None], those: Sequence[Tensor | None], tolerance: float) -> bool:
    """Both are `sampled`. An overflow, or the 0/0 of a shard without weight, is right if both have it."""
    if [t if t is None else t.shape for t in these] != [t if t is None else t.shape for t in those]:
        return False
    these, those = map_tensors(lambda tensor: tensor.nan_to_num(1e30, 1e30, -1e30), (list(these), list(those)))
    return distance(these, those) <= tolerance * norm(those)
