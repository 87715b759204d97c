"""Records a pass in a rehearsal that leaves no trace, and proves the recording on a second batch."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.trainer.batches import Shard
from abreast.trainer.generators import undoing_draws
from abreast.trainer.losses.graph import leaves_of
from abreast.trainer.losses.probe import distance, norm
from abreast.trainer.losses.result import Result
from abreast.trainer.nested import map_tensors, tensors_in
from abreast.trainer.output import WholeBatch
from abreast.trainer.passes import EagerPass
from abreast.trainer.replay.cuda import Capturer, graphed
from abreast.trainer.replay.escapes import PythonCalls, Unrecordable, as_if_capturing
from abreast.trainer.replay.program import Program, build
from abreast.trainer.replay.recorder import Recorder, Recording
from abreast.trainer.replicas.replica import Replica
from abreast.trainer.replicas.transfer import Gradients, copy_into

_SEED = 1024.0  # Large enough that fp16 gradients do not vanish, and small enough that they seldom overflow.


class Rehearsal(NamedTuple):
    recording: Recording
    result: Result
    gradients: Gradients


def rehearse(run: EagerPass) -> Rehearsal:
    """Runs the pass on a copy of its shard, and takes back every draw and every write."""
    replica, shard = run.replica, run.shard
    recorder, calls = Recorder(replica.device), PythonCalls()
    recording, gradients = recorder.recording, []
    run.shard = Shard(map_tensors(_copy, shard.batch), shard.rows)
    try:
        recording.inputs = list(map(recorder.add_input, tensors_in(run.shard.batch)))
        with undoing_draws(replica.device), as_if_capturing(), calls:
            with recorder.reads, recorder:
                result = run.forward()
            if isinstance(result, WholeBatch):
                raise Unrecordable("a WholeBatch is computed between the shards' passes", "Set replay=False.", "")
            recording.outputs = list(map(recorder.name_of, tensors_in(result)))
            if run.loss.training:
                _refuse_other_parameters(run)
                seed = torch.full_like(result.loss, _SEED)
                recording.seed, recorder.calls = recorder.add_input(seed), recording.backward
                with recorder.reads, recorder:
                    gradients = run.backward(seed)
                recording.gradients = [None if g is None else recorder.name_of(g) for g in gradients]
    finally:
        run.shard = shard
        recorder.undo()
        replica.take_gradients()
    if recording.draws and calls.sets_generator is not None:
        why = "the step seeds or rewinds the generator, as activation checkpointing does around dropout,"
        raise Unrecordable(why, "Keep draws out of that part.", calls.sets_generator)
    return Rehearsal(recorder.finish(), map_tensors(Tensor.detach, result), gradients)


class Player:
    """A proven recording of one replica's pass."""

    def __init__(self, recording: Recording, run: EagerPass, compile: bool, capturer: Capturer | None) -> None:
        """Raises `Unrecordable` unless `recording`, made on an earlier batch, gives what `run` gives on this one."""
        expected = rehearse(run)
        self._recording, self._training = recording, run.loss.training
        self._template = map_tensors(lambda _: _HOLE, expected.result)
        self._is_flat = expected.result.metrics is None and expected.result.outputs is None
        self._seed, self._seed_value = torch.full_like(expected.result.loss, _SEED), _SEED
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
        return all(torch.equal(tensor, value) for tensor, value in self._recording.assumed)

    def forward(self, batch: Any) -> tuple[Result, list[Tensor]]:
        with self._modes():
            outputs, saved = self._program.forward(*tensors_in(batch))
        fill = iter(outputs).__next__
        if self._is_flat:
            return Result._make([fill() if part is _HOLE else part for part in self._template]), saved
        return map_tensors(lambda _: fill(), self._template), saved

    def backward(self, saved: list[Tensor], seed: float) -> Gradients:
        if seed != self._seed_value:
            self._seed_value = seed
            self._seed.fill_(seed)
        with self._modes():
            return self._program.backward(saved, self._seed)

    def _modes(self) -> torch.set_grad_enabled:
        """No graph is built, but the CPU's LSTM keeps its workspace for backward only in grad mode."""
        return torch.set_grad_enabled(self._training)

    def _run(self, program: Program, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Gradients]:
        outputs, saved = program.forward(*map(_copy, inputs))
        return outputs, program.backward(saved, self._seed) if self._training else []

    def _prove(self, program: Program, inputs: Sequence[Tensor], expected: Rehearsal) -> None:
        with self._leaving_no_trace():
            outputs, gradients = self._run(program, inputs)
        wanted = tensors_in(expected.result)
        tolerance = 1e-5 if self._seed.is_cpu else 2e-2  # A GPU's atomic additions come in any order.
        groups = [([a], [b]) for a, b in zip(outputs, wanted)] + [(gradients, expected.gradients)]
        if len(outputs) != len(wanted) or not all(_close(these, those, tolerance) for these, those in groups):
            raise Unrecordable(
                "a recording gave another result than the step itself on the next batch",
                "Compute with torch's operators alone, and pass what varies in the batch as tensors.",
                "",
            )

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        written, generators = self._recording.written, self._recording.generators
        values, states = list(map(_copy, written)), [generator.get_state() for generator in generators]
        try:
            with undoing_draws(self._seed.device), self._modes():
                yield
        finally:
            copy_into(written, values)
            for generator, state in zip(generators, states):
                generator.set_state(state)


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


_HOLE = torch.empty(0)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides where they leave no gaps, as `Replay` gives every input."""
    return tensor.detach().clone()


def _close(these: Sequence[Tensor | None], those: Sequence[Tensor | None], tolerance: float) -> bool:
    if [t if t is None else t.shape for t in these] != [t if t is None else t.shape for t in those]:
        return False
    # An overflow, or the 0/0 of a shard without weight, is right if both have it.
    finite = functools.partial(
        map_tensors, lambda tensor: (tensor if tensor.is_complex() else tensor.double()).nan_to_num(1e30, 1e30, -1e30)
    )
    these, those = finite(list(these)), finite(list(those))
    return distance(these, those) <= tolerance * norm(those)


def _refuse_other_parameters(run: EagerPass) -> None:
    own = set(map(id, run.replica.parameters))
    if any(isinstance(leaf, torch.nn.Parameter) and id(leaf) not in own for leaf in leaves_of(run.graph())):
        why = "the loss gives a gradient to parameters outside the model"
        raise Unrecordable(why, "Freeze them with requires_grad_(False), or add them to the model.", "")
