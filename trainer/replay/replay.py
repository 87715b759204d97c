"""Decides, for each batch, whether its passes are run, recorded or replayed."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast.config.cores import CoreLimit
from abreast.trainer.batches import PLAIN, Shard
from abreast.trainer.nested import children, keys, map_tensors, tensors_in
from abreast.trainer.passes import EagerPass, Pass, cores_for_each
from abreast.trainer.replay import cuda
from abreast.trainer.replay.escapes import Unrecordable
from abreast.trainer.replay.recorder import Recording
from abreast.trainer.replay.rehearsal import Player, ReplayedPass, rehearse
from abreast.trainer.replicas.model_state import ModelState
from abreast.trainer.replicas.transfer import Gradients
from abreast.trainer.watch import Watch

logger = logging.getLogger("abreast")

MOST_RECORDINGS = 32
STALE_AFTER = 1000  # A recording makes way for a new one after this many batches without use, so none thrash.
_MOST_SEEN = 512
_PATIENCE = 8  # Batches in a row that are unlike any before, until the log says so.
_LONGEST_REST = 64
_recording_lock = threading.RLock()  # Captures and compilations must not overlap, not even two trainers'.


@dataclass
class _Case:
    """One combination of Python values and batch shapes. Its first batch is run, the second also recorded."""

    last_used: int
    recordings: list[Recording] | None = None
    players: list[Player] | None = None
    watches: tuple[Watch, ...] = ()  # Keeps alive the objects whose ids are in its key.


class Replay:
    def __init__(self, state: ModelState, devices: int, compile: bool) -> None:
        self._state, self._devices, self._compile = state, devices, compile
        self._model_watches, self._loss_watches = _Watches(), _Watches()
        self._seen: OrderedDict[Hashable, int] = OrderedDict()  # With the tries at recording that are left.
        self._cases: dict[Hashable, _Case] = {}
        self._capturers = WeakIdKeyDictionary()
        self._batches = self._novelties = self._rest_until = 0
        self._logged: set[str] = set()
        self._lent = False

    def kept(self, gradients: Gradients) -> Gradients:
        """Accumulated gradients, safe from the next replay: a CUDA graph writes its own to the same place each time."""
        lent, self._lent = self._lent, False
        return [g if g is None else g.clone() for g in gradients] if lent else gradients

    def passes(self, eager: list[EagerPass]) -> list[Pass] | None:
        """Replays that give what `eager` would, or `None`."""
        self._batches += 1
        if self._batches < self._rest_until:
            return None
        try:
            players = self._players(eager)
        except Unrecordable as problem:
            self._log(str(problem))
            return None
        if players is None:
            return None
        self._lent = any(self._capturers.get(run.replica) for run in eager) if self._capturers else False
        return [ReplayedPass(player, run.replica, _dense(run.shard)) for player, run in zip(players, eager)]

    def _players(self, eager: list[EagerPass]) -> list[Player] | None:
        model, loss_fn = self._state.model, eager[0].loss_fn
        package = (getattr(loss_fn, "__module__", None) or "").partition(".")[0]
        watches = (
            self._model_watches.current(model, lambda: Watch(model, "model", package=package)),
            self._loss_watches.current(loss_fn, lambda: Watch(loss_fn, "loss_fn", self._state.ids, package)),
        )
        if blind_spot := watches[0].blind_spot or watches[1].blind_spot:
            self._rest_until = self._batches + _LONGEST_REST
            raise Unrecordable(f"{blind_spot}, which cannot be watched", "Keep it out of the step's reach.", "")
        loss = eager[0].loss
        key = watches[0].digest, watches[1].digest, loss, loss.channels_last, *[form_of(r.shard.batch) for r in eager]
        case = self._cases.get(key)
        if case is None and key not in self._seen:
            self._note_novelty(key)
            return None
        self._novelties = 0
        if case is None and not (self._seen[key] and self._make_room(eager)):
            return None
        try:
            if case is None:
                self._cases[key] = _Case(self._batches, self._on_each(eager, lambda _, run: rehearse(run).recording))
                self._cases[key].watches = watches
                return None
            case.last_used = self._batches
            if case.players is None:
                case.players = self._on_each(eager, lambda index, run: self._player(case, index, run))
            if not all(map(Player.holds, case.players)):
                why = "a tensor has changed whose value the step reads in Python"
                raise Unrecordable(why, "Keep it a tensor, and branch with torch.where.", "")
            return case.players
        except Unrecordable:
            self._cases.pop(key, None)
            self._seen[key] = 0
            raise
        except Exception as error:
            # If the batch is at fault, the eager pass that follows raises the error again, and the next one may do.
            self._cases.pop(key, None)
            self._seen[key] = max(self._seen.get(key, 0) - 1, 0)
            if self._seen[key]:
                return None
            why = f"recording failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise Unrecordable(why, "Make every tensor on the model's device, or set replay=False.", "") from error

    def _player(self, case: _Case, index: int, run: EagerPass) -> Player:
        assert case.recordings is not None
        if capturer := self._capturers.get(run.replica) or cuda.capturer_for(run.replica.device):
            self._capturers[run.replica] = capturer
        return Player(case.recordings[index], run, self._compile, capturer)

    def _on_each(self, eager: list[EagerPass], work: Callable[[int, EagerPass], Any]) -> list[Any]:
        results, cores = [], cores_for_each(eager[: self._devices])
        with _recording_lock:
            for index, run in enumerate(eager):
                run.shard = _dense(run.shard)
                with CoreLimit(cores):
                    results.append(work(index, run))
        return results

    def _make_room(self, eager: list[EagerPass]) -> bool:
        capturers = filter(None, (self._capturers.get(run.replica) for run in eager))
        if len(self._cases) < MOST_RECORDINGS and all(capturer.has_room() for capturer in capturers):
            return True
        oldest = min(self._cases, key=lambda key: self._cases[key].last_used, default=None)
        if oldest is not None and self._batches - self._cases[oldest].last_used > STALE_AFTER:
            del self._cases[oldest]
            return True
        raise Unrecordable("there is no room for more recordings", "Pad batches to fewer shapes.", "")

    def _note_novelty(self, key: Hashable) -> None:
        self._seen[key] = 2
        if len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        self._novelties += 1
        if self._novelties < _PATIENCE:
            return
        changed = self._model_watches.just_changed or self._loss_watches.just_changed
        if changed is None:
            why = "the batch's shapes or Python values keep changing"
            raise Unrecordable(why, "Pad batches to a few shapes, and put only tensors in them.", "")
        if self._novelties % 2 == 0:  # Finding what changed takes milliseconds, so look less and less often.
            self._rest_until = self._batches + min(self._novelties * 2, _LONGEST_REST)
        raise Unrecordable(
            f"{changed} changes every step",
            "Make it a tensor that is changed in place, or keep it out of loss_fn and the model.",
            "",
        )

    def _log(self, message: str) -> None:
        if message not in self._logged and len(self._logged) < _MOST_SEEN:
            self._logged.add(message)
            logger.warning("Running without replay: %s", message)


class _Watches:
    """The last few snapshots of something, so that going back and forth between states needs no new ones."""

    def __init__(self) -> None:
        self._recent: list[Watch] = []
        self.just_changed: str | None = None

    def current(self, root: Any, take: Callable[[], Watch]) -> Watch:
        self.just_changed = None
        for watch in self._recent:
            if watch.root == root and watch.unchanged():
                break
        else:
            watch = take()
            self.just_changed = watch.difference(self._recent[0]) if self._recent else None
        if not self._recent or watch is not self._recent[0]:
            self._recent = [watch, *(other for other in self._recent if other.digest != watch.digest)][:4]
        return watch


def form_of(node: Any, values: bool = True) -> Any:
    """All of a batch but the contents of its tensors and, without `values`, of its other leaves."""
    if isinstance(node, Tensor):
        return node.shape, node.dtype, node.stride() if node.layout == torch.strided else None, node.requires_grad
    parts = children(node)
    if parts is not None:
        names = () if isinstance(node, (tuple, list)) else tuple(keys(node))
        return type(node), names, *[form_of(part, values) for part in parts]
    if values and not isinstance(node, PLAIN):
        raise Unrecordable(f"the batch holds a {type(node).__name__}", "Put only tensors in it.", "")
    return repr(node) if values else type(node)


def _dense(shard: Shard) -> Shard:
    """A tensor with gaps or overlaps is copied, so that the rehearsal's copy of it has the same strides."""
    if all(map(Tensor.is_contiguous, tensors_in(shard.batch))):
        return shard
    return Shard(map_tensors(torch.clone, shard.batch), shard.rows)
