"""`Replicate` in one process: every device runs the whole model on its own rows."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from abreast.config.training import TrainingConfig
from abreast.dataset.shards import Shards
from abreast.trainer.batches import Shard, count_rows, split
from abreast.trainer.engines.protocol import Tally
from abreast.trainer.engines.waves import EndOfForward, Waves, reaches_shared_state, share_state
from abreast.trainer.losses.graph import leaves_of, reenters_forward
from abreast.trainer.losses.loss import Loss, Retry, identity
from abreast.trainer.losses.probe import Probe
from abreast.trainer.losses.result import Result, combine
from abreast.trainer.losses.split_check import check_split
from abreast.trainer.losses.whole_batch import find_shared_scalars, has_scalars, whole_loss
from abreast.trainer.output import LossFn, WholeBatch
from abreast.trainer.passes import EagerPass, Pass
from abreast.trainer.replay.layout import ChannelsLast
from abreast.trainer.replay.optimizer import FusedUpdates
from abreast.trainer.replay.replay import Replay, form_of
from abreast.trainer.replicas.model_state import ModelState, muted
from abreast.trainer.replicas.replica import Replicas
from abreast.trainer.replicas.transfer import Gradients, add_into, move
from abreast.trainer.watch import Watch

_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class ReplicateEngine:
    """Keeps the gradient sums in the `.grad` of the user's own parameters."""

    def __init__(self, state: ModelState, devices: Sequence[torch.device], config: TrainingConfig) -> None:
        self.replayed = 0
        self._state, self._devices, self._config = state, devices, config
        self._replicas = Replicas(state, devices)
        self._waves = Waves(len(devices), config.executor)
        self._losses: dict[Hashable, Loss] = {}
        self._replay = Replay(state, len(devices), config.compile) if config.replay else None
        self._fused = FusedUpdates() if config.replay else None
        self._compiled_forms: set[Hashable] = set()

    @property
    def parameters(self) -> list[nn.Parameter]:
        return self._state.parameters

    def train(self, batch: Any, loss_fn: LossFn, tally: Tally) -> tuple[Result, Tally]:
        return self._run(batch, loss_fn, tally, training=True)

    def validate(self, batch: Any, loss_fn: LossFn) -> Result:
        return self._run(batch, loss_fn, Tally(), training=False)[0]

    def reduce(self, tally: Tally) -> Tally:
        return tally

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if not (self._fused and self._fused.step(optimizer)):
                optimizer.step()

    def discard(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def _run(self, batch: Any, loss_fn: LossFn, tally: Tally, training: bool) -> tuple[Result, Tally]:
        """Runs a batch wholly or not at all."""
        state = self._state
        state.update()
        shards = split(batch, len(self._devices), state.fewest_rows())
        key = identity(loss_fn), training
        if key not in self._losses:
            self._losses[key] = Loss(training, self._config.compile and not self._config.replay)
        loss = self._losses[key]
        state.save_buffers()
        sums = self._replicas.first.take_gradients()  # Earlier batches' sums wait here.
        if self._replay:
            sums = self._replay.kept(sums)
        try:
            with muted(hooks) if (hooks := state.parameter_hooks()) else nullcontext():
                while True:
                    try:
                        result, gradients, tally = self._attempt(batch, shards, loss, loss_fn, tally)
                        break
                    except Retry:
                        self._undo()
            add_into(sums, gradients)
        except BaseException:
            self._undo()
            raise
        finally:
            for parameter, total in zip(state.parameters, sums):
                parameter.grad = total
        return result, tally

    def _undo(self) -> None:
        self._state.restore_buffers()
        self._replicas.drop_gradients()

    def _attempt(
        self, batch: Any, shards: list[Shard], loss: Loss, loss_fn: LossFn, tally: Tally
    ) -> tuple[Result, Gradients, Tally]:
        eager = self._eager_passes(shards, loss, loss_fn)
        replayed = self._replay.passes(eager) if self._replay else None
        passes: Sequence[Pass] = replayed or eager
        threaded = len(passes) > 1 and self._gains_from_threads(eager, replayed is not None)
        if threaded and loss.check_is_due:
            loss.takes_turns = reaches_shared_state(Watch(loss_fn, "loss_fn", self._state.ids))
        in_turns = threaded and (loss.takes_turns or share_state(passes[: len(self._devices)]))
        run_wave = functools.partial(self._waves.run, threaded=threaded, in_turns=in_turns)

        sums: Gradients = [None] * len(self._state.parameters)
        results: list[Result | WholeBatch] = []
        for wave in self._in_waves(passes):
            rows = [run.shard.rows or 1 for run in wave]
            seeds = [tally.scale * (count / sum(rows)) for count in rows]
            job = functools.partial(self._run_pass, wave, seeds, loss.training, len(passes) == 1)
            returned, gradients = zip(*run_wave(wave, job))
            results += returned
            if loss.training and not any(isinstance(result, WholeBatch) for result in results):
                weights = [result.weight if len(passes) == 1 else float(result.weight) for result in returned]
                tally, factors = tally.plus(weights, rows)
                self._add(sums, wave, gradients, factors)

        if any(isinstance(result, WholeBatch) for result in results):
            result, tally = self._finish_whole_batch(batch, eager, results, run_wave, sums, tally)
        else:
            device = self._replicas.first.device
            result = combine(cast(list[Result], results), [shard.rows for shard in shards], device)
            if len(shards) > 1 and not result.stated and loss.check_is_due and (probe := self._probe(batch, eager)):
                check_split(probe)
        if len(shards) > 1:
            self._replicas.merge_statistics([shard.rows or 1 for shard in shards])
            loss.split_batches += 1
        self.replayed += replayed is not None and loss.training
        return result, sums, tally

    def _eager_passes(self, shards: list[Shard], loss: Loss, loss_fn: LossFn) -> list[EagerPass]:
        autocast = _AUTOCAST[self._config.precision]
        channels_last = self._config.replay and self._state.has_convolutions and loss.channels_last
        return [
            EagerPass(
                loss,
                loss_fn,
                replica,
                Shard(move(shard.batch, replica.device), shard.rows),
                autocast,
                ChannelsLast(loss) if channels_last else nullcontext(),
                may_compile=True,
            )
            for replica, shard in zip(self._replicas.refreshed(len(shards)), shards)
        ]

    def _gains_from_threads(self, passes: list[EagerPass], replayed: bool) -> bool:
        if replayed:  # Launching a CUDA graph takes less time than handing it to a thread.
            return any(run.replica.device.type == "cpu" for run in passes)
        if self._config.compile and not self._config.replay:  # torch.compile warms up on one thread at a time.
            form = passes[0].loss, self._replicas.edits, *(form_of(run.shard.batch, values=False) for run in passes)
            known = form in self._compiled_forms
            self._compiled_forms.add(form)
            return known
        return True

    def _in_waves(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        size = len(self._devices)
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _run_pass(
        self, wave: Sequence[Pass], seeds: list[float], training: bool, alone: bool, index: int, done: EndOfForward
    ) -> tuple[Result | WholeBatch, Gradients]:
        """One shard, on its own thread."""
        run = wave[index]
        result = run.forward()
        nodes = [] if alone else run.graph()
        done(lambda: reenters_forward(nodes))
        if nodes:
            self._replicas.refuse_strays(run.replica, leaves_of(nodes))
        if isinstance(result, WholeBatch):
            return result, []
        result = result.weighed(run.shard.rows, alone)
        return result, run.backward(seeds[index]) if training and result.weight != 0 else []

    def _finish_whole_batch(
        self,
        batch: Any,
        passes: list[EagerPass],
        results: list[Result | WholeBatch],
        run_wave: Callable[..., Any],
        sums: Gradients,
        tally: Tally,
    ) -> tuple[Result, Tally]:
        parts = [result for result in results if isinstance(result, WholeBatch)]
        if len(parts) < len(results):
            raise TypeError("loss_fn returned a WholeBatch for some shards only. Return one for every shard.")
        loss = passes[0].loss
        if len(parts) > 1 and has_scalars(parts[0]) and (loss.check_is_due or loss.shared_scalars is None):
            loss.shared_scalars = find_shared_scalars(self._probe(batch, passes))
        result, seeds = whole_loss(passes, parts, tally.scale)
        if loss.training:
            tally, (factor,) = tally.plus([float(result.weight)], [1])
            for wave, wave_seeds in zip(self._in_waves(passes), self._in_waves(seeds)):
                job = functools.partial(_run_backward, wave, wave_seeds)
                self._add(sums, wave, run_wave(wave, job), [factor] * len(wave))
        return result, tally

    def _add(self, sums: Gradients, wave: Sequence[Pass], parts: Sequence[Gradients], factors: list[float]) -> None:
        for gradients, factor in zip(parts, factors):
            if factor not in (0, 1) and (present := [gradient for gradient in gradients if gradient is not None]):
                torch._foreach_mul_(present, factor)
        # A shard with no weight is left out, since its mean and gradient may be 0/0.
        add_into(sums, self._replicas.sum([(run.replica, g) for run, g, factor in zip(wave, parts, factors) if factor]))

    def _probe(self, batch: Any, passes: list[EagerPass]) -> Probe | None:
        rows = batch[0] if isinstance(batch, Shards) else batch
        count = count_rows(rows)
        usable = count and passes[0].shard.rows and (count == passes[0].shard.rows or rows is batch)
        return Probe(passes[0], self._replicas.scratch(), Shard(rows, count)) if usable else None


def _run_backward(wave: Sequence[EagerPass], seeds: Sequence[Any], index: int, done: EndOfForward) -> Gradients:
    done(lambda: reenters_forward(wave[index].graph()))
    return wave[index].backward_from(seeds[index])
