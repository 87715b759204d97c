"""Split and accumulated batches give one device's gradient."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from reference import (
    Parameter,
    Setup,
    assert_same_weights,
    cross_entropy,
    labelled,
    mlp,
    plain_loop,
    regression,
    sgd,
    squared_error,
)
from torch import nn
from torch.nn.utils import parametrizations

from abreast import Output, Shards, train_batch, validate_batch


def gradient_of(trainer):
    trainer.sync_gradients()
    return trainer.model.w.grad.tolist()


def logits_loss(model, labels):
    return F.cross_entropy(model.w.expand(len(labels), 2), labels)


def test_an_uneven_split(setup):
    trainer = setup.trainer(Parameter(1.0), lambda model, x: (model.w * x).square().mean())
    for _ in range(4):
        trainer.zero_grad()
        assert train_batch(trainer, torch.arange(1.0, 6.0)).loss.item() == pytest.approx(11)
        assert gradient_of(trainer) == pytest.approx(22)


@pytest.mark.parametrize(("rows", "devices", "sizes"), [(10, 4, [3, 3, 2, 2]), (1, 2, [1])])
def test_shard_sizes(rows, devices, sizes):
    seen = []

    def loss_fn(model, x):
        seen.append(len(x))
        return Output((model.w * x).mean(), weight=len(x))

    trainer = Setup(["cpu"] * devices).trainer(Parameter(1.0), loss_fn)
    train_batch(trainer, torch.arange(1.0, rows + 1))
    assert seen == sizes
    assert gradient_of(trainer) == pytest.approx((rows + 1) / 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        sgd,
        lambda model: sgd(model, momentum=0.9, nesterov=True, weight_decay=0.01),
        lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1, amsgrad=True),
        lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        lambda model: torch.optim.RMSprop(model.parameters()),
    ],
)
def test_optimizers(setup, optimizer):
    trainer = setup.equals_plain_loop(mlp, cross_entropy, labelled(8) + labelled(1, rows=3), optimizer, clip_norm=0.5)
    assert (trainer.steps, trainer.replayed) == (9, 6 if setup.replay else 0)


def test_one_device_equals_a_plain_loop_bit_for_bit():
    def make():
        return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 3))

    Setup(["cpu"]).equals_plain_loop(make, cross_entropy, labelled(rows=7), tolerance=0)


@pytest.mark.parametrize("accumulated", [False, True])
def test_ignored_labels(setup, accumulated):
    trainer = setup.trainer(Parameter([0.0, 0.0]), logits_loss)
    parts = [torch.tensor([0, 0, 0, -100]), torch.tensor([1, -100, -100, -100])]
    for _ in range(4):
        trainer.zero_grad()
        for batch in parts if accumulated else [torch.cat(parts)]:
            train_batch(trainer, batch)
        assert gradient_of(trainer) == pytest.approx([-0.25, 0.25])


CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 0.5], dtype=torch.float64)
MEANS = {
    "smoothing": lambda model, x, y: F.cross_entropy(model(x), y, label_smoothing=0.1),
    "regulariser": lambda model, x, y: F.cross_entropy(model(x), y) * 2 + 0.1 * model[0].weight.square().sum(),
    "nll": lambda model, x, y: F.nll_loss(model(x).log_softmax(1), y),
    "module": lambda model, x, y: nn.CrossEntropyLoss(ignore_index=1)(model(x), y.abs() % 3),
    "pixels": lambda model, x, y: F.cross_entropy(model(x)[..., None, None], y[:, None, None]),
    "stacked": lambda model, x, y: torch.stack([F.cross_entropy(model(x * k), y) for k in (1, 2)]).mean(),
    "weights": lambda model, x, y: F.cross_entropy(model(x), y, CLASS_WEIGHTS.to(x), label_smoothing=0.2),
    "unreduced": lambda model, x, y: F.cross_entropy(model(x), y, reduction="none").mean(),
    "soft": lambda model, x, y: F.cross_entropy(model(x), x[:, :3].softmax(1)),
    "unused": lambda model, x, y: (F.cross_entropy(model(x), y), model(x).square().mean())[1],
}
if hasattr(F, "linear_cross_entropy"):
    MEANS["linear"] = lambda model, x, y: F.linear_cross_entropy(model[:2](x), model[2].weight, y)


@pytest.mark.parametrize("mean", MEANS)
def test_cross_entropy_means_are_weighed_unasked(setup, mean):
    def loss_fn(model, batch):
        return MEANS[mean](model, *batch)

    batches = [(x, torch.tensor([0, 1, 2, -100, -100, -100, 2]).roll(k)) for k, (x, _) in enumerate(labelled(rows=7))]
    trainer = setup.equals_plain_loop(mlp, loss_fn, batches)
    expected = loss_fn(copy.deepcopy(trainer.model).cpu(), batches[0]).item()
    for _ in range(4):
        assert validate_batch(trainer, batches[0]).loss.item() == pytest.approx(expected)


def test_class_weights_weigh_the_loss_but_not_the_metrics(setup):
    def loss_fn(model, labels):
        logits = model.w.expand(len(labels), 2)
        loss = F.cross_entropy(logits, labels, trainer.local(class_weights))
        return Output(loss, metrics={"accuracy": (logits.argmax(1) == labels).double().mean()})

    class_weights = torch.tensor([1.0, 3.0])
    trainer = setup.trainer(Parameter([0.0, 0.0]), loss_fn)
    for _ in range(4):
        trainer.zero_grad()
        assert train_batch(trainer, torch.tensor([0, 1])).metrics["accuracy"].item() == 0.5
        assert gradient_of(trainer) == pytest.approx([0.25, -0.25])
    assert trainer.replayed == 2 * setup.replay


def test_a_shard_or_a_step_with_every_label_ignored(setup):
    model = Parameter([0.0, 0.0])
    trainer = setup.trainer(model, logits_loss)
    for _ in range(4):
        assert train_batch(trainer, torch.tensor([-100, -100, -100, -100])).loss.item() == 0
        assert trainer.step() is False
        assert train_batch(trainer, torch.tensor([-100, -100, 0, 0])).loss.item() == pytest.approx(math.log(2))
        assert gradient_of(trainer) == pytest.approx([-0.5, 0.5])
        trainer.zero_grad()
    assert (model.w.tolist(), trainer.steps) == ([0, 0], 0)


def test_a_masked_mean_of_nothing_leaves_no_nan(setup):
    def loss_fn(model, mask):
        return Output((model.w * mask).sum() / mask.sum(), weight=mask.sum())

    trainer = setup.trainer(Parameter(2.0), loss_fn)
    for _ in range(3):
        trainer.zero_grad()
        for mask in ([0.0, 0, 0, 0], [0.0, 0, 1, 1], [0.0, 0, 0, 0]):
            train_batch(trainer, torch.tensor(mask))
        assert gradient_of(trainer) == pytest.approx(1)


def test_a_short_last_window_is_a_full_step(setup):
    model = Parameter(0.0)
    trainer = setup.trainer(model, lambda model, x: (model.w * x).mean(), sgd(model, lr=1))
    for index in range(5):
        train_batch(trainer, torch.ones(4))
        if index % 2 or index == 4:
            trainer.step()
    assert model.w.item() == pytest.approx(-3)


def test_any_number_of_parts(setup):
    batches = regression(rows=11)
    expected = mlp()
    model = copy.deepcopy(expected)
    plain_loop(expected, sgd(expected), squared_error, batches)
    trainer = setup.trainer(model, squared_error)
    for x, y in batches:
        train_batch(trainer, Shards(zip(x.split([1, 4, 0, 2, 3, 1]), y.split([1, 4, 0, 2, 3, 1]))))
        trainer.step()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("how", ["trainer", "optimizer", "optimizer, in place", "model"])
def test_zero_grad_discards_on_every_replica(setup, how):
    model = Parameter(0.0)
    optimizer = sgd(model, lr=1, weight_decay=1e-30)
    trainer = setup.trainer(model, lambda model, x: (model.w * x).mean(), optimizer)
    discard = {"trainer": trainer.zero_grad, "optimizer": optimizer.zero_grad, "model": model.zero_grad}.get(
        how, lambda: optimizer.zero_grad(set_to_none=False)
    )
    for _ in range(3):
        train_batch(trainer, torch.full((4,), 100.0))
        discard()
        train_batch(trainer, torch.ones(4))
        assert trainer.step()
    train_batch(trainer, torch.ones(4))
    discard()
    assert not trainer.step()
    assert model.w.item() == pytest.approx(-3)


def test_synced_gradients_can_be_edited_and_added_to(setup):
    model = Parameter(0.0)
    trainer = setup.trainer(model, lambda model, x: (model.w * x).mean(), sgd(model, lr=1))
    train_batch(trainer, torch.ones(2))
    train_batch(trainer, torch.full((2,), 3.0))
    assert gradient_of(trainer) == gradient_of(trainer) == pytest.approx(2)
    train_batch(trainer, torch.full((4,), 6.0))
    assert gradient_of(trainer) == pytest.approx(4)
    model.w.grad.mul_(10)
    trainer.step()
    assert (model.w.item(), trainer.grad_norm.item(), model.w.grad) == (pytest.approx(-40), pytest.approx(40), None)


def test_a_layer_that_is_never_called_keeps_its_weights(setup):
    model = nn.ModuleList([mlp(), nn.Linear(2, 2)])
    before = copy.deepcopy(model[1])
    trainer = setup.trainer(model, lambda model, batch: cross_entropy(model[0], batch), sgd(model, weight_decay=0.1))
    for batch in labelled():
        train_batch(trainer, batch)
        trainer.sync_gradients()
        assert model[1].weight.grad is None
        trainer.step()
    assert_same_weights(model[1], before, 0)


def test_a_layer_that_only_the_last_shard_calls(setup):
    def loss_fn(model, x):
        rows = [model[int(row[0] > 0)](row).square().mean() for row in x]
        return torch.stack(rows).mean()

    batches = [torch.tensor([[-1.0, 2], [-2, 1], [-1, 1], [3, 1]])] * 4
    setup.equals_plain_loop(lambda: nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]), loss_fn, batches)


def tied():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    model[1].weight = model[0].weight
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(3, 4), nn.LSTM(4, 3, 2, batch_first=True)

    def forward(self, tokens):
        self.lstm.flatten_parameters()
        return self.lstm(self.embed(tokens[:, None].expand(-1, 3)))[0][:, -1]


def wrapped(wrap):
    return lambda: nn.Sequential(nn.Embedding(3, 4), wrap(nn.Linear(4, 3)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        tied,
        Recurrent,
        *map(wrapped, [nn.utils.weight_norm, nn.utils.spectral_norm]),
        *map(wrapped, [parametrizations.weight_norm, parametrizations.spectral_norm]),
    ],
)
def test_layers_with_unusual_weights(setup, make):
    setup.equals_plain_loop(make, cross_entropy, [(torch.randint(3, (5,)), y) for _, y in labelled()])


def test_a_sparse_embedding_is_clipped_like_a_dense_one(setup):
    batches = [(torch.randint(3, (5,)), y) for _, y in labelled()]
    expected = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    model = copy.deepcopy(expected)
    model[0].sparse = True
    plain_loop(expected, sgd(expected), cross_entropy, batches, clip_norm=0.1)
    trainer = setup.trainer(model, cross_entropy, clip_norm=0.1)
    for batch in batches:
        train_batch(trainer, batch)
        trainer.step()
    assert_same_weights(model, expected)


def test_a_gradient_penalty(setup):
    def loss_fn(model, batch):
        x = batch[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    assert setup.equals_plain_loop(mlp, loss_fn, labelled()).replayed == 4 * setup.replay


def test_generator_and_critic(setup):
    def critic_loss(model, batch):
        return (model["critic"](model["generator"](batch[0])) - model["critic"](batch[1])).mean()

    def generator_loss(model, batch):
        return -model["critic"](model["generator"](batch[0])).mean()

    expected = nn.ModuleDict({"generator": mlp(4, 3), "critic": mlp(3, 1)})
    model = copy.deepcopy(expected)
    optimizers = [sgd(model["critic"]), sgd(model["generator"])]
    trainer = setup.trainer(model, critic_loss, optimizers)
    for batch in regression():
        plain_loop(expected, sgd(expected["critic"]), critic_loss, [batch])
        plain_loop(expected, sgd(expected["generator"]), generator_loss, [batch])
        train_batch(trainer, batch)
        assert trainer.step(optimizers[0])
        train_batch(trainer, batch, loss_fn=generator_loss)
        optimizers[0].zero_grad()
        assert trainer.step(optimizers[1])
    assert_same_weights(model, expected)
    assert trainer.replayed == 8 * setup.replay


def test_training_in_stages(setup):
    batches, expected = labelled(), mlp()
    model = copy.deepcopy(expected)
    trainer = setup.trainer(model, cross_entropy, sgd(model[2]))
    for stage in (lambda model: model[2], lambda model: model):
        plain_loop(expected, torch.optim.Adam(stage(expected).parameters()), cross_entropy, batches)
        trainer.optimizers = torch.optim.Adam(stage(model).parameters())
        for batch in batches:
            train_batch(trainer, batch)
            trainer.step()
    assert_same_weights(model, expected)


def test_parameter_hooks_see_the_whole_gradient_once(setup):
    calls = []

    def make():
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model[2].bias.register_post_accumulate_grad_hook(lambda parameter: calls.append(parameter.grad.tolist()))
        return model

    setup.equals_plain_loop(make, cross_entropy, labelled())
    torch.testing.assert_close(calls[6:], calls[:6])


def test_stepping_the_optimizer_directly_is_refused(setup):
    model = Parameter(1.0)
    trainer = setup.trainer(model, lambda model, x: (model.w * x).mean())
    train_batch(trainer, torch.ones(4))
    with pytest.raises(RuntimeError, match=r"trainer\.step\(\)"):
        trainer.optimizers[0].step()
    assert model.w.item() == 1
    assert trainer.step()
    assert model.w.item() == pytest.approx(0.9)


def test_the_callers_modes_do_not_reach_the_shards(setup):
    model = Parameter(0.0)
    trainer = setup.trainer(model, lambda model, x: (model.w * x).mean())
    for _ in range(4):
        with torch.inference_mode():
            validate_batch(trainer, torch.ones(4))
        with torch.no_grad():
            train_batch(trainer, torch.ones(4))
        trainer.step()
    assert model.w.item() == pytest.approx(-0.4)
