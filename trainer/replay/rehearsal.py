"""Records a pass in a rehearsal that leaves no trace."""

from typing import NamedTuple

import torch
from torch import Tensor

from abreast.trainer.batches import Shard
from abreast.trainer.compare import sampled
from abreast.trainer.extra_calls import ExtraCall
from abreast.trainer.losses.graph import leaves_of
from abreast.trainer.losses.result import Result
from abreast.trainer.nested import map_tensors, tensors_in
from abreast.trainer.output import WholeBatch
from abreast.trainer.passes import EagerPass
from abreast.trainer.replay.escapes import Unrecordable, as_if_capturing, refuse_python_values
from abreast.trainer.replay.recorder import Recorder, Recording
from abreast.trainer.replicas.transfer import Gradients

SEED = 1024.0  # Large enough that fp16 gradients do not vanish, and small enough that they seldom overflow.


class Rehearsal(NamedTuple):
    recording: Recording
    result: Result
    gradients: Gradients  # Sampled.


def rehearse(run: EagerPass) -> Rehearsal:
    """Runs the pass on a copy of its shard, and takes back every draw and every write."""
    replica, shard = run.replica, run.shard
    recorder, calls = Recorder(replica.device), ExtraCall(replica.device)
    recording, gradients = recorder.recording, []
    run.shard = Shard(
        map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), shard.batch),
        shard.rows,
    )
    try:
        recording.inputs = list(map(recorder.add_input, tensors_in(run.shard.batch)))
        with as_if_capturing(), calls:
            with recorder.reads, recorder:
                result = run.forward()
            if isinstance(result, WholeBatch):
                raise Unrecordable("a WholeBatch is computed between the shards' passes", "Set replay=False.", "")
            recording.outputs = list(map(recorder.name_of, tensors_in(result)))
            if run.loss.training:
                _refuse_other_parameters(run)
                seed = torch.full_like(result.loss, SEED)
                recording.seed, recorder.calls = recorder.add_input(seed), recording.backward
                with recorder.reads, recorder:
                    gradients = run.backward(seed)
                recording.gradients = [None if g is None else recorder.name_of(g) for g in gradients]
    finally:
        run.shard = shard
        recorder.undo()
        replica.take_gradients()
    refuse_python_values(calls, recording.draws)
    return Rehearsal(recorder.finish(), map_tensors(Tensor.detach, result), sampled(gradients))


def _refuse_other_parameters(run: EagerPass) -> None:
    own = set(map(id, run.replica.parameters))
    if any(isinstance(leaf, torch.nn.Parameter) and id(leaf) not in own for leaf in leaves_of(run.graph())):
        why = "the loss gives a gradient to parameters outside the model"
        raise Unrecordable(why, "Freeze them with requires_grad_(False), or add them to the model.", "")
