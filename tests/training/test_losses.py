"""Losses that depend on the split are refused, and have a way to be right."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Parameter, Setup, abreast_loop, cross_entropy, labelled, mlp, regression, sgd, squared_error
from torch import nn

from abreast import Output, Shards, WholeBatch, train_batch, validate_batch


def masked_batches(count=6):
    mask = torch.tensor([[1, 0, 0], [1, 1, 1], [1, 1, 1], [1, 1, 0], [0, 0, 0]])
    return [(x, y, mask.roll(k, 0)) for k, (x, y) in enumerate(regression(count))]


def errors(model, batch):
    return (model(batch[0]) - batch[1]).square()


def masked_mean(model, batch):
    return (errors(model, batch) * batch[2]).sum() / batch[2].sum()


def negatives(a, b, scale=1.0):
    return F.cross_entropy(a @ b.T * scale, torch.arange(len(a), device=a.device))


def summed_vae(model, batch):
    return errors(model, (batch[0] + torch.randn_like(batch[0]), batch[1])).sum()


@pytest.mark.parametrize(
    ("loss_fn", "fix"),
    [
        (lambda model, batch: errors(model, batch).sum(), "return the mean"),
        (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1].argmax(1), reduction="sum"), "return the mean"),
        (summed_vae, "return the mean"),
        (masked_mean, r"weight=mask\.sum\(\)"),
        (lambda model, batch: negatives(model(batch[0]), batch[1]), "WholeBatch"),
        (lambda model, batch: errors(model, batch).mean().sqrt(), "WholeBatch"),
    ],
)
def test_a_loss_that_depends_on_the_split_is_refused(split_setup, loss_fn, fix):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), mlp())
    split_setup.refuses(model, loss_fn, masked_batches()[0], fix)


@pytest.mark.parametrize("batch", [torch.ones(2), Shards([torch.ones(2), torch.ones(1)])])
def test_a_sum_is_refused_on_the_smallest_batches(batch):
    Setup(["cpu", "cpu"]).refuses(Parameter(1.0), lambda model, x: (model.w * x).sum(), batch, "sum over rows")


def test_validation_is_checked_too():
    trainer = Setup(["cpu", "cpu"]).trainer(mlp(), lambda model, batch: errors(model, batch).sum())
    with pytest.raises(ValueError, match="sum over rows"):
        validate_batch(trainer, regression()[0])


def test_padding_that_appears_later_is_caught(split_setup):
    trainer = split_setup.trainer(mlp(), masked_mean)
    abreast_loop(trainer, [(x, y, torch.ones_like(mask)) for x, y, mask in masked_batches(5)])
    with pytest.raises(ValueError, match="masked mean"):
        abreast_loop(trainer, masked_batches(3))


def mixup(order):
    def loss_fn(model, batch):
        (x, y), share = batch, float(np.random.beta(2, 2))
        other = order(len(x))
        logits = model(share * x + (1 - share) * x[other])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[other])

    return loss_fn


ORDINARY = {
    "dropout and BatchNorm": cross_entropy,
    "noise": lambda model, batch: cross_entropy(model, (batch[0] + torch.randn(batch[0].shape), batch[1])),
    "numpy noise": lambda model, batch: cross_entropy(
        model, (batch[0] + torch.tensor(np.random.randn(*batch[0].shape)).float(), batch[1])
    ),
    "python noise": lambda model, batch: cross_entropy(model, batch) * random.random(),
    "random mask": lambda model, batch: cross_entropy(
        model, (batch[0] * (torch.rand(len(batch[0]), 4) > 0.3), batch[1])
    ),
    "sampled": lambda model, batch: cross_entropy(model, (batch[0], torch.ones(len(batch[0]), 3).multinomial(1)[:, 0])),
    "mixup": mixup(torch.randperm),
    "mixup by numpy": mixup(np.random.permutation),
    "mixup by flipping": mixup(lambda rows: torch.arange(rows).flip(0)),
    "mixup by rolling": mixup(lambda rows: torch.arange(rows).roll(1)),
    "regulariser": lambda model, batch: cross_entropy(model, batch) + sum(p.abs().sum() for p in model.parameters()),
}


@pytest.mark.parametrize("rows", [4, 9, 40])
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_loss_is_never_refused(name, rows, pool):
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=rows > 4), nn.Dropout(), mlp())
    trainer = Setup(["cpu", "cpu"], pool).trainer(model, ORDINARY[name], sgd(model, lr=0.01))
    abreast_loop(trainer, labelled(17, rows))
    assert trainer.steps == 17


def test_a_perfect_fit_is_not_refused():
    model = nn.Linear(64, 3)
    batches = [(x, model(x).detach()) for x in torch.randn(9, 12, 64)]
    assert max(abreast_loop(Setup(["cpu", "cpu"]).trainer(model, squared_error, sgd(model, 0.01)), batches)) < 1e-9


def test_the_check_disturbs_no_generator_and_no_buffer():
    def run(stated):
        def loss_fn(model, batch):
            loss = cross_entropy(model, batch) * random.random() * np.random.rand()
            return Output(loss, weight=len(batch[0])) if stated else loss

        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp())
        abreast_loop(Setup(["cpu", "cpu"]).trainer(model, loss_fn), labelled())
        return model.state_dict()

    torch.testing.assert_close(run(stated=False), run(stated=True), rtol=0, atol=0)


def test_the_check_does_not_rewind_the_draws_of_a_fetch(pool):
    def loss_fn(model, batch):
        draws.append(pool.submit(fetch).result())
        return cross_entropy(model, batch)

    def fetch():
        return random.random(), np.random.rand()

    draws = []
    abreast_loop(Setup(["cpu", "cpu"]).trainer(mlp(), loss_fn), labelled(2))
    assert len(draws) > 4
    assert all(len(set(column)) == len(draws) for column in zip(*draws))


def test_a_stated_weight(setup):
    setup.equals_plain_loop(mlp, lambda model, b: Output(masked_mean(model, b), weight=b[2].sum()), masked_batches())


def with_temperature():
    model = mlp()
    model.scale = nn.Parameter(torch.tensor(0.0))
    return model


WHOLE = {
    "sum": lambda model, batch: WholeBatch(torch.sum, errors(model, batch) / 10),
    "mask": lambda model, b: WholeBatch(lambda e, mask: (e * mask).sum() / mask.sum(), errors(model, b), b[2]),
    "partial sums": lambda model, b: WholeBatch(torch.div, (errors(model, b) * b[2]).sum(), b[2].sum()),
    "negatives": lambda model, batch: WholeBatch(negatives, model(batch[0]), batch[1]),
    "temperature": lambda model, batch: WholeBatch(negatives, model(batch[0]), batch[1], model.scale.exp()),
    "raw temperature": lambda model, batch: WholeBatch(negatives, model(batch[0]), batch[1], model.scale),
    "closure": lambda model, b: WholeBatch(lambda x, y: negatives(x, y, model.scale.exp()), model(b[0]), b[1]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_batch(setup, name):
    batches = masked_batches()
    trainer = setup.equals_plain_loop(with_temperature, WHOLE[name], batches)
    whole = WHOLE[name](copy.deepcopy(trainer.model).cpu(), batches[0])
    parts = Shards(zip(*(field.split([2, 2, 1]) for field in batches[0])))
    for batch in (batches[0], parts):
        assert validate_batch(trainer, batch).loss.item() == pytest.approx(whole.fn(*whole.tensors).item())


def test_whole_batch_takes_metrics(setup):
    def loss_fn(model, x):
        return WholeBatch(lambda y: Output(y.mean(), metrics={"largest": y.max()}, outputs=y), model.w * x)

    output = train_batch(setup.trainer(Parameter(2.0), loss_fn), torch.arange(3.0))
    assert (output.loss.item(), output.metrics["largest"].item(), output.outputs.tolist()) == (2, 4, [0, 2, 4])


def test_whole_batch_refuses_what_it_cannot_join(split_setup):
    batch = regression()[0]
    two_views = lambda model, batch: WholeBatch(torch.std, model(torch.cat([batch[0], -batch[0]])))  # noqa: E731
    split_setup.refuses(mlp(), two_views, batch, "wrong order")
    split_setup.refuses(mlp(), lambda model, b: WholeBatch(torch.sqrt, errors(model, b).mean()), batch, "neither a sum")
