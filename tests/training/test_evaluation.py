"""`evaluate` and `predict` see every row once, in order."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from reference import Parameter, Setup, cross_entropy, labelled, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from abreast import Arrays, Output, RandomAccessDataset, evaluate, predict

pytestmark = pytest.mark.filterwarnings("error")


def with_accuracy(model, batch):
    logits, labels = model(batch[0]), batch[1]
    right = (logits.argmax(1) == labels).sum() / (labels != -100).sum()
    return Output(F.cross_entropy(logits, labels), metrics={"accuracy": right}, outputs=(logits, labels))


def shuffled(kind, *arrays, batch_size=4):
    if kind == "DataLoader":
        return DataLoader(TensorDataset(*arrays), batch_size, shuffle=True, drop_last=True)
    return RandomAccessDataset(Arrays(*arrays), batch_size=batch_size, shuffle=True, drop_last=True, seed=0)


def test_one_row_of_five_right(setup):
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    data = RandomAccessDataset(Arrays(torch.eye(2)[[1, 1, 1, 1, 0]], torch.zeros(5).long()), batch_size=5)
    assert evaluate(setup.trainer(model, with_accuracy), data)["accuracy"] == pytest.approx(0.2)


@pytest.mark.parametrize("kind", ["RandomAccessDataset", "DataLoader"])
def test_evaluate_equals_one_pass_over_all_rows(setup, kind):
    x, y = labelled(1, rows=23)[0]
    y[[0, 1, 2, 3, 4, 5, 9]] = -100
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp())
    with torch.no_grad():
        expected = with_accuracy(copy.deepcopy(model).eval(), (x, y))
    f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro", ignore_index=-100)
    wanted = {"loss": expected.loss, "accuracy": expected.metrics["accuracy"], "f1": f1(*expected.outputs)}
    scores = evaluate(setup.trainer(model, with_accuracy), shuffled(kind, x, y), metrics={"f1": f1})
    assert scores == pytest.approx({name: value.item() for name, value in wanted.items()})
    assert all(type(score) is float for score in scores.values())
    assert all(module.training for module in model.modules())


def test_metrics_of_every_form_are_fed_on_the_calling_thread(pool):
    class Threads:
        def reset(self):
            self.seen = set()

        def update(self, logits, labels):
            self.seen.add(threading.current_thread())

        def compute(self):
            return self.seen == {threading.current_thread()}

    recall = torchmetrics.Recall("multiclass", num_classes=3, average=None)
    collection = torchmetrics.MetricCollection({"top": torchmetrics.Accuracy("multiclass", num_classes=3)})
    trainer = Setup(["cpu", "cpu"], pool).trainer(mlp(), with_accuracy)
    scores = evaluate(trainer, labelled(), metrics=[Threads(), recall, collection])
    assert list(scores) == ["loss", "accuracy", "Threads", *(f"MulticlassRecall/{k}" for k in range(3)), "top"]
    assert (scores["Threads"], scores["top"]) == (1, pytest.approx(scores["accuracy"]))
    with pytest.raises(ValueError, match="outputs="):
        evaluate(trainer, labelled(), loss_fn=cross_entropy, metrics=recall)


@pytest.mark.parametrize("kind", ["RandomAccessDataset", "DataLoader"])
def test_predict_gives_every_row_in_the_sources_order(setup, kind):
    def fn(model, batch):
        return {"scaled": model.w * batch[0], "each": [*batch[0][:, None]]}

    rows = predict(setup.trainer(Parameter(2.0), cross_entropy), shuffled(kind, torch.arange(23.0), torch.ones(23)), fn)
    assert rows["scaled"].tolist() == list(range(0, 46, 2))
    assert [row.item() for row in rows["each"]] == list(range(23))
    assert rows["scaled"].is_cpu and rows["each"][-1].is_cpu and not rows["scaled"].requires_grad


@pytest.mark.parametrize(
    "fn",
    [
        lambda _, x: [str(int(row)) for row in x],
        lambda _, x: [torch.ones(int(row)) for row in x],
        lambda _, x: x.numpy(),
    ],
)
def test_predict_joins_lists_and_arrays(fn):
    x = torch.arange(7.0)
    rows = predict(Setup(["cpu", "cpu"]).trainer(Parameter(2.0), cross_entropy), x.split(4), fn)
    assert repr(rows) == repr(fn(None, x))


def test_predict_refuses_what_is_not_per_row():
    trainer = Setup(["cpu", "cpu"]).trainer(Parameter(2.0), cross_entropy)
    with pytest.raises(ValueError, match="rows first"):
        predict(trainer, [torch.ones(4, 3)], lambda _, x: x.T)
    with pytest.raises(ValueError, match="no batches"):
        predict(trainer, [], lambda _, x: x)


def test_trainings_order_and_generator_are_not_disturbed():
    data, untouched = (
        shuffled("RandomAccessDataset", *labelled(1, rows=23)[0][:1], torch.arange(23)) for _ in range(2)
    )
    trainer, state = Setup(["cpu", "cpu"]).trainer(Parameter(2.0), cross_entropy), torch.get_rng_state()
    order = [predict(trainer, data, lambda _, b: b[1]).tolist() and batch[1].tolist() for batch in data.get_data()]
    assert order == [batch[1].tolist() for batch in untouched.get_data()]
    assert torch.equal(state, torch.get_rng_state())


def test_another_model_stands_in(setup):
    def loss_fn(model, x):
        return (model.w * x).mean()

    trainer, average, batches = setup.trainer(Parameter(1.0), loss_fn), Parameter(0.0), [torch.ones(4)] * 4
    for value in (3, 5):
        average.w.data.fill_(value)
        assert evaluate(trainer, batches, model=average) == {"loss": value}
        assert predict(trainer, batches, lambda model, x: model.w * x, model=average).tolist() == [value] * 16
    assert (evaluate(trainer, batches), average.training) == ({"loss": 1}, True)
