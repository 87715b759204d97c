"""Replicas follow the user's model."""

import copy
import gc
import time
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from reference import Parameter, Setup, abreast_loop, assert_same_weights, cross_entropy, labelled, mlp, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast import Output, Shards, train_batch, validate_batch


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.options, self.offset = 1.0, {"gains": [1.0]}, torch.zeros(3)
        self.register_buffer("shift", torch.zeros(3))
        self.body, self.head, self.spare = nn.Linear(4, 4), mlp(), nn.Parameter(torch.ones(3))
        self.activation = lambda x: self.body(x).tanh() * self.scale

    def forward(self, x):
        x = self.head(self.activation(x)) * self.options["gains"][0] * (1 if self.head[1].training else 3)
        return x * self.spare + self.shift + self.offset.to(x.device)


def replace_head(model, optimizer):
    torch.manual_seed(5)
    model.head[2] = nn.Linear(8, 3).to(model.spare.device)
    optimizer.add_param_group({"params": model.head[2].parameters()})


EDITS = {
    "attribute": lambda model, _: setattr(model, "scale", model.scale * 2),
    "nested value": lambda model, _: model.options["gains"].insert(0, len(model.options["gains"]) + 1),
    "freeze": lambda model, _: model.body.requires_grad_(not model.body.weight.requires_grad),
    "eval": lambda model, _: model.head[1].train(not model.head[1].training),
    "load": lambda model, _: model.load_state_dict({k: v * 0.5 + 0.1 for k, v in model.state_dict().items()}),
    "clamp": lambda model, _: [p.data.clamp_(-0.2, 0.2) for p in model.parameters()],
    "rebind data": lambda model, _: setattr(model.body.weight, "data", model.body.weight.data * 2),
    "buffer": lambda model, _: model.shift.data[0].add_(1),
    "rebind buffer": lambda model, _: setattr(model, "shift", model.shift.flip(0) + torch.arange(3).to(model.shift)),
    "plain tensor": lambda model, _: model.offset.data[1].add_(1),
    "replace": replace_head,
    "group": lambda model, o: len(o.param_groups) > 1 or o.add_param_group({"params": [model.spare], "lr": 0.5}),
    "hook": lambda model, _: model.body.register_forward_hook(lambda module, inputs, output: output * 2),
    "momentum": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.5),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_between_steps(setup, name):
    def edit(step, model, optimizer):
        if step in (4, 8):
            EDITS[name](model, optimizer)

    def optimizer(model):
        return torch.optim.SGD([*model.body.parameters(), *model.head.parameters()], lr=0.1, momentum=0.9)

    trainer = setup.equals_plain_loop(Scaled, cross_entropy, labelled(12), optimizer, edit)
    assert trainer.replayed >= 6 * setup.replay or "cuda:0" in setup.devices  # There, `offset` is on the CPU.


def test_what_forward_writes_is_the_first_shards(setup):
    class Remembers(Parameter):
        def forward(self, x):
            self.last = self.last + x[0]
            self.total += x[0]
            self.firsts.append(x[0].item())
            return self.w * x + self.last + self.total

    model = Remembers(0.0)
    model.register_buffer("last", torch.tensor(0.0))
    model.register_buffer("total", torch.tensor(0.0))
    model.firsts = []
    trainer = setup.trainer(model, lambda model, x: model(x).mean(), sgd(model, lr=0))
    abreast_loop(trainer, [torch.tensor([1.0, 1, 5, 5])] * 5)
    assert (model.last.item(), model.total.item(), model.firsts) == (5, 5, [1] * 5)


def test_a_weight_that_forward_writes_is_written_once(setup):
    class Averaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.average = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False)

        def forward(self, x):
            self.average.weight.data.lerp_(self.online.weight.data, 0.25)
            return self.online(x) + self.average(x)

    trainer = setup.equals_plain_loop(Averaged, cross_entropy, labelled(10))
    assert trainer.replayed >= 7 * setup.replay


@pytest.mark.parametrize("from_step", [0, 5])
def test_a_helper_object_that_forward_writes(setup, from_step):
    class Context:
        in_use = False

    class Contextual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.context = mlp(), Context()

        def forward(self, x):
            if not self.context.in_use:
                return self.body(x)
            self.context.gate = x[:, :1]
            time.sleep(0.002)  # Gives another shard the chance to overwrite it.
            return self.body(x) * self.context.gate

    def edit(step, model, _):
        model.context.in_use = step >= from_step

    setup.equals_plain_loop(Contextual, cross_entropy, labelled(8, rows=6), edit=edit)


def test_batch_norm_statistics_merge_by_rows(setup):
    model, expected = nn.Sequential(nn.BatchNorm1d(4), mlp(), nn.BatchNorm1d(3).eval()), nn.BatchNorm1d(4)
    trainer = setup.trainer(model, cross_entropy)
    for batch in labelled():
        expected(batch[0])
        train_batch(trainer, batch)
        trainer.step()
        validate_batch(trainer, batch)
    torch.testing.assert_close(model[0].running_mean.cpu(), expected.running_mean)
    assert model[0].num_batches_tracked == 6
    assert (model[0].training, model[2].training, model[2].running_mean.tolist()) == (True, False, [0, 0, 0])


def test_batch_norm_gets_no_one_row_shard(setup):
    setup.equals_plain_loop(lambda: nn.Sequential(nn.BatchNorm1d(4), mlp()), cross_entropy, labelled(rows=3))


def test_shards_and_batches_draw_different_noise(split_setup):
    def loss_fn(model, x):
        return Output((model.w * x).mean(), outputs=torch.randn(len(x), device=x.device))

    trainer = split_setup.trainer(Parameter(1.0), loss_fn)
    noise = torch.cat([train_batch(trainer, torch.ones(4)).outputs for _ in range(6)])
    assert len(noise.unique()) == 24


def test_noise_that_only_a_later_shard_draws_is_new_each_batch():
    def loss_fn(model, x):
        return Output(model.w * 1, weight=1, outputs=torch.randn(1) if x[0] else torch.zeros(1))

    trainer = Setup(["cpu", "cpu"]).trainer(Parameter(1.0), loss_fn)
    assert len({train_batch(trainer, torch.arange(2)).outputs[1].item() for _ in range(5)}) == 5


@pytest.mark.parametrize("devices", [["cpu"], ["cpu"] * 3, ["cpu:0", "cpu:1"]])
def test_a_seed_settles_the_weights_bit_for_bit(devices, pool):
    def run(executor, replay):
        torch.manual_seed(3)
        model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 3))
        trainer = Setup(devices, executor, replay).trainer(model, cross_entropy)
        abreast_loop(trainer, labelled(10, rows=31))
        assert trainer.replayed == 8 * replay
        return model

    assert_same_weights(run(pool, replay=False), run(None, replay=False), 0)
    assert_same_weights(run(pool, replay=True), run(None, replay=True), 0)
    assert_same_weights(run(pool, replay=True), run(pool, replay=False), 1e-5)  # The same draws; a fused update.


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_inside_activation_checkpointing(setup, reentrant):
    def loss_fn(model, x):
        kept = checkpoint(lambda x: F.dropout(x * model.w), x.detach().requires_grad_(), use_reentrant=reentrant)
        return kept.square().mean()

    trainer = setup.trainer(Parameter(1.0), loss_fn)
    for _ in range(10):
        loss = train_batch(trainer, torch.rand(6, 50)).loss
        trainer.sync_gradients()
        assert trainer.model.w.grad.item() == pytest.approx(2 * loss.item())  # Only if both passes drop the same.
        trainer.zero_grad()


@pytest.mark.parametrize("kept", ["in a closure", "on the model", "as an attribute"])
def test_a_hook_that_stores_activations(setup, kept):
    shared = {}

    def make():
        model = mlp()
        model.seen = shared if kept == "on the model" else {}
        if kept == "as an attribute":
            model[0].register_forward_hook(lambda module, inputs, output: setattr(model, "hidden", output))
        else:
            model[0].register_forward_hook(lambda module, inputs, output: shared.update(hidden=output))
        return model

    def loss_fn(model, batch):
        loss = cross_entropy(model, batch)
        hidden = model.hidden if kept == "as an attribute" else (model.seen or shared)["hidden"]
        return loss + hidden.square().mean()

    setup.equals_plain_loop(make, loss_fn, labelled(20))


def test_a_local_teacher_follows_its_original(setup):
    def loss_fn(model, batch):
        with torch.no_grad():
            target = local(teacher)(batch[0])
        return F.mse_loss(model(batch[0]), target)

    def edit(step, model, optimizer):
        teacher[2].bias.data.fill_(step)

    teacher, batches, expected = mlp().eval(), labelled(), mlp()
    trainer = setup.trainer(copy.deepcopy(expected), loss_fn)
    local = trainer.local
    abreast_loop(trainer, batches, edit)
    plain = Setup(["cpu"]).trainer(expected, loss_fn)
    abreast_loop(plain, batches, edit)
    assert_same_weights(trainer.model, expected)
    assert trainer.replayed == 4 * setup.replay


def test_a_loss_that_closes_over_the_model_is_refused(split_setup):
    model = mlp()
    split_setup.refuses(model, lambda _, batch: cross_entropy(model, batch), labelled()[0], "original model|device")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.Embedding(3, 4, max_norm=1), "max_norm"),
        (lambda: nn.SyncBatchNorm(4), "SyncBatchNorm"),
        (lambda: torch.compile(nn.Linear(4, 4)), "compile=True"),
    ],
)
def test_layers_that_cannot_be_split_are_refused(layer, message):
    Setup(["cpu", "cpu"]).refuses(nn.Sequential(layer(), mlp()), cross_entropy, labelled()[0], message)


def test_a_model_in_eval_mode_stays_so_with_one_warning(setup):
    trainer = setup.trainer(mlp().eval(), cross_entropy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        abreast_loop(trainer, labelled())
    assert ["eval mode" in str(warning.message) for warning in caught] == [True]
    assert not any(module.training for module in trainer.model.modules())


@pytest.mark.parametrize(("devices", "copies"), [(["cpu"] * 3, 1), (["cpu:0", "cpu:1", "cpu:1"], 2)])
def test_replicas_last_and_a_device_holds_one_copy_of_the_weights(devices, copies):
    replicas, addresses = set(), set()

    def loss_fn(model, batch):
        replicas.add(model), addresses.add(model[0].weight.data_ptr())
        return Output(cross_entropy(model, batch), weight=len(batch[0]))

    trainer = Setup(devices).trainer(mlp(), loss_fn)
    abreast_loop(trainer, labelled())
    train_batch(trainer, Shards(labelled(3)))
    assert (len(replicas), len(addresses)) == (3, copies)
    assert trainer.model in replicas


def test_a_trainer_leaves_nothing_behind(setup):
    model = mlp()
    optimizer = sgd(model)
    trainer = setup.trainer(model, cross_entropy, optimizer)
    abreast_loop(trainer, labelled())
    train_batch(trainer, labelled()[0])
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
    assert not optimizer._optimizer_step_pre_hooks
    assert vars(model).keys() == vars(mlp()).keys()
