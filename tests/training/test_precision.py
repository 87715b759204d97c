"""Autocast, loss scaling and compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import (
    Parameter,
    Setup,
    abreast_loop,
    assert_same_weights,
    cross_entropy,
    labelled,
    logged,
    mlp,
    needs,
    plain_loop,
    sgd,
)
from torch import nn

from abreast import Output, WholeBatch, train_batch, validate_batch


@pytest.fixture
def single(setup):
    """Autocast leaves float64 alone."""
    torch.set_default_dtype(torch.float32)
    return setup


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)]
)
def test_every_shard_runs_in_the_precision(single, precision, dtype):
    def loss_fn(model, batch):
        logits = model(batch[0])
        assert logits.dtype == dtype
        return F.cross_entropy(logits, batch[1])

    batches, expected = labelled(), mlp()
    trainer = single.trainer(copy.deepcopy(expected), loss_fn, precision=precision)
    plain_loop(expected, sgd(expected), cross_entropy, batches)
    with torch.autocast("cpu"):  # The caller's own has no effect.
        abreast_loop(trainer, batches)
    assert_same_weights(trainer.model, expected, 0.01)
    assert trainer.replayed == 4 * single.replay


def scaled_sum(model, x):
    return model(x).float().mean()


def test_an_overflow_in_one_shard_skips_that_step(single):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    trainer, results = single.trainer(model, scaled_sum, sgd(model, lr=1), precision="fp16", clip_norm=10), []
    for step in range(8):
        train_batch(trainer, torch.tensor([[0.5], [0.5], [0.5], [6e4 if step == 5 else 0.5]]))
        results.append(trainer.step())
    assert results == [step != 5 for step in range(8)]
    assert (model.weight.item(), trainer.steps) == (pytest.approx(-3.5), 7)


def test_a_large_weight_does_not_overflow(single):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    trainer = single.trainer(
        model, lambda m, x: Output(scaled_sum(m, x), weight=100_000), sgd(model, 1), precision="fp16"
    )
    for _ in range(4):
        train_batch(trainer, torch.full((4, 1), 0.25))
        train_batch(trainer, torch.full((4, 1), 0.75))
        assert trainer.step()
    assert model.weight.item() == pytest.approx(-2)


COMPILED = [["cpu:0", "cpu:1"], pytest.param(["cuda:0", "cuda:0"], marks=needs(["cuda:0"]))]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("devices", COMPILED)
def test_compile(devices, replay, pool, float64, caplog):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * model[1][0].weight.square().sum()

    def make():
        return nn.Sequential(nn.BatchNorm1d(4).eval(), mlp())

    batches = [(x, torch.tensor([0, 1, 2, -100, -100, 2]).roll(k)) for k, (x, _) in enumerate(labelled(rows=6))]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    trainer = Setup(devices, pool, replay).equals_plain_loop(make, loss_fn, batches, compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    expected = loss_fn(copy.deepcopy(trainer.model).cpu(), batches[0]).item()
    assert [validate_batch(trainer, batches[0]).loss.item() for _ in range(3)] == pytest.approx([expected] * 3)
    assert (trainer.replayed, logged(caplog)) == ((4 + 1) * replay, [])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("replay", [False, True])
def test_compile_with_statistics_draws_and_local_tensors(replay, pool, caplog):
    def loss_fn(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1], trainer.local(class_weights))
        return Output(loss, outputs=torch.randn_like(batch[0]))

    class_weights, expected = torch.tensor([1.0, 2, 3]), nn.BatchNorm1d(4)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp())
    trainer, noise = Setup(["cpu", "cpu"], pool, replay).trainer(model, loss_fn, compile=True), []
    for x, y in labelled(rows=6):
        expected(x)
        output = train_batch(trainer, (x, y))
        assert output.weight == class_weights[y].sum()
        noise.append(output.outputs)
        trainer.step()
    torch.testing.assert_close(model[0].running_mean, expected.running_mean)
    assert (len(torch.cat(noise).unique()), trainer.replayed, logged(caplog)) == (6 * 6 * 4, 4 * replay, [])


@pytest.mark.timeout(600)
def test_compile_with_a_whole_batch(pool, float64):
    def loss_fn(model, x):
        return WholeBatch(torch.std, model.w * x)

    Setup(["cpu", "cpu"], pool).equals_plain_loop(lambda: Parameter(1.0), loss_fn, list(torch.rand(4, 6)), compile=True)
