import copy
import csv
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Parameter, Setup, assert_same_weights, cross_entropy, labelled, mlp, needs, plain_loop, sgd
from resumable import assert_identical, dataset, new_trainer
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from abreast import (
    CSVLog,
    DivergenceCheck,
    EarlyStopping,
    KeepBest,
    Listener,
    MemoryUse,
    MovingAverage,
    Run,
    Schedule,
    evaluate,
    fit,
)


class Rows(Listener):
    """Adds the next dict to each row."""

    def __init__(self, *rows):
        self.rows = rows

    def measure(self, run):
        return self.rows[len(run.history)]


def scores(*values):
    return Rows(*({"score": value} for value in values))


def counting_trainer():
    """Its weight is minus the steps taken."""
    model = Parameter(0.0)
    return Setup(["cpu"]).trainer(model, lambda model, x: (model.w * x).mean(), sgd(model, 1.0))


ONE_STEP = [torch.ones(2)]


def test_a_schedule_and_a_moving_average_equal_a_plain_loop(setup):
    model, batches = mlp(), labelled()
    expected, seen = copy.deepcopy(model), []
    optimizer = sgd(expected, momentum=0.9)
    schedule = OneCycleLR(optimizer, 0.5, total_steps=6)
    for batch in batches:
        plain_loop(expected, optimizer, cross_entropy, [batch])
        schedule.step()
        seen.append(nn.utils.parameters_to_vector(expected.parameters()).detach())
    shares = 0.8 ** torch.arange(5.0, -1, -1)

    average = MovingAverage(model, 0.8, valid=batches)
    trainer = setup.trainer(model, cross_entropy, sgd(model, momentum=0.9))
    listeners = [Schedule(OneCycleLR(trainer.optimizers[0], 0.5, total_steps=6), every="step"), average]
    [row] = fit(trainer, batches, epochs=1, listeners=listeners)
    assert_same_weights(model, expected)
    nn.utils.vector_to_parameters(shares @ torch.stack(seen) / shares.sum(), expected.parameters())
    assert_same_weights(average.model, expected)
    assert row["average_loss"] == pytest.approx(evaluate(trainer, batches, model=expected)["loss"])


def test_an_average_of_half_precision_weights_keeps_small_changes():
    trainer = counting_trainer()
    average = MovingAverage(trainer.model.bfloat16(), 0.999)
    with Run(trainer, [average]) as run:
        for value in [100.0] * 500 + [110.0] * 500:
            trainer.model.w.data.fill_(value)
            average.on_step(run)
    assert average.model.w.item() == pytest.approx(100 + 10 / (1 + 0.999**500), abs=0.5)


def test_an_average_takes_buffers_and_computed_weights():
    with pytest.warns(FutureWarning):
        trainer = new_trainer(nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)), nn.BatchNorm1d(3)))
    average = MovingAverage(trainer.model, 0.0)
    fit(trainer, dataset(), epochs=1, listeners=[average])
    assert_identical(average.model.state_dict(), trainer.model.state_dict())


def test_a_plateau_lowers_the_rate():
    trainer = counting_trainer()
    schedule = Schedule(
        ReduceLROnPlateau(trainer.optimizers[0], factor=0.5, patience=0), every="epoch", monitor="score"
    )
    fit(trainer, ONE_STEP, epochs=4, listeners=[schedule, scores(3, 2, 2, 1)])
    assert trainer.model.w.item() == -3.5


@pytest.mark.parametrize(("mode", "rows"), [("min", 5), ("max", 4)])
def test_early_stopping_counts_rows_without_a_gain(mode, rows):
    stopper = EarlyStopping("score", patience=2, mode=mode)
    for _ in range(2):  # It starts anew in another run.
        history = fit(counting_trainer(), ONE_STEP, epochs=6, listeners=[stopper, scores(3, 4, 2, math.nan, 2, 0)])
        assert len(history) == rows


def test_the_best_weights_are_kept_and_restored(tmp_path):
    trainer, best = counting_trainer(), KeepBest(tmp_path, "score", n=2, mode="max", restore=True)
    fit(trainer, ONE_STEP, epochs=6, listeners=[best, scores(math.nan, 1, 5, 2, 4, 4)])
    assert [torch.load(path)["w"].item() for path in best.paths] == [-3, -5]
    assert set(tmp_path.iterdir()) == set(best.paths)
    assert trainer.model.w.item() == -3


@pytest.mark.parametrize("save_seconds", [0, 600])
def test_a_diverged_run_raises_and_is_never_saved(tmp_path, save_seconds):
    data = ONE_STEP * 3 + [torch.full((2,), math.nan)] + ONE_STEP * 3
    plan = {"checkpoint": tmp_path, "keep": 1, "save_seconds": save_seconds, "listeners": [DivergenceCheck()]}
    with pytest.raises(FloatingPointError, match="learning rate"):
        fit(counting_trainer(), data, epochs=1, **plan)
    assert [torch.load(file)["model"]["w"].item() for file in tmp_path.iterdir()] == [0 if save_seconds else -3]


def test_a_loss_above_the_limit_counts_as_diverged():
    with pytest.raises(FloatingPointError, match="the loss is 0"):
        fit(counting_trainer(), ONE_STEP, epochs=3, listeners=[DivergenceCheck(limit=-1)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs(["cuda:0"]))])
def test_memory_use_sees_an_allocation(device):
    class Hoard(Listener):
        def on_epoch(self, run):
            self.kept = torch.ones(2**25, device=device)

    first, second = fit(new_trainer(devices=[device]), labelled(1), epochs=2, listeners=[MemoryUse(), Hoard()])
    name = "memory_mib" if device == "cpu" else "cuda0_mib"
    assert second[name] - first[name] > 64


def test_misuse_is_refused():
    trainer, other = counting_trainer(), counting_trainer()
    plateau = ReduceLROnPlateau(other.optimizers[0])
    for make, message in [
        (lambda: Schedule(plateau, every="step"), "every='epoch'"),
        (lambda: Schedule(plateau, every="batch"), "every='batch'"),
        (lambda: Schedule(plateau, every="epoch"), "not the trainer's"),
        (lambda: EarlyStopping("valid_accuracy"), "mode="),
        (lambda: EarlyStopping(), "no metric 'valid_loss'"),
        (lambda: MovingAverage(trainer.model, 1.0), "decay"),
        (lambda: MovingAverage(other.model), "another model"),
        (lambda: Rows({"loss": 1}), "Two metrics"),
        (lambda: Rows({"note": "good"}), "one number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fit(trainer, ONE_STEP, epochs=1, listeners=[make()])


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_csv_gains_late_columns_and_keeps_earlier_runs(tmp_path):
    log, history = CSVLog(tmp_path / "logs" / "log.csv"), []
    for rows in (Rows({}, {}, {"late": 0.1}, {}), Rows({"other": 2}, {}, {}, {"late": -1})):
        history += fit(counting_trainer(), ONE_STEP, epochs=4, listeners=[log, rows])
    written = read_csv(tmp_path / "logs" / "log.csv")
    assert [{name: float(cell) for name, cell in row.items() if cell} for row in written] == history


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.text("=+-@'\",\\\n\r\t nx\u2028é\ud800", max_size=4), unique=True, max_size=6))
def test_any_name_is_one_cell_of_text(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("csv") / "log.csv"
    with Run(counting_trainer(), [CSVLog(path), Rows({name: index for index, name in enumerate(names)})]) as run:
        run.report()
    [row] = read_csv(path)
    assert len(path.read_text(encoding="utf-8").splitlines()) == 2
    assert list(map(float, row.values()))[3:] == list(range(len(names)))
    assert not any(name.lstrip().startswith(tuple("=+-@")) for name in row)


def test_someone_elses_csv_is_left_alone(tmp_path):
    (path := tmp_path / "data.csv").write_text("name,age\n")
    with pytest.raises(ValueError, match="not a run's log"):
        fit(counting_trainer(), ONE_STEP, epochs=1, listeners=[CSVLog(path)])
    assert path.read_text() == "name,age\n"
