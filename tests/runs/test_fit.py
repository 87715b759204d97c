import copy
import io
import math
import sys

import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Parameter, Setup, assert_same_weights, cross_entropy, labelled, mlp, needs, plain_loop, sgd
from resumable import Crash, dataset, new_trainer

from abreast import Listener, Output, Run, Schedule, Trainer, TrainingConfig, fit, train_batch
from abreast.trainer.listeners import progress


def joined(batches):
    return tuple(map(torch.cat, zip(*batches)))


def test_fit_equals_a_plain_loop(setup):
    model, batches, valid = mlp(), labelled(5), labelled(2)
    batches[0][1][:3] = -100
    expected, history = copy.deepcopy(model), []
    optimizer, windows = sgd(expected), [joined(batches[start : start + 2]) for start in (0, 2, 4)]
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for epoch in (1, 2, 3):
        losses = plain_loop(expected, optimizer, cross_entropy, windows)
        schedule.step()
        loss = (7 * losses[0] + 10 * losses[1] + 5 * losses[2]) / 22
        valid_loss = cross_entropy(expected, joined(valid)).item()
        history.append(pytest.approx({"epoch": epoch, "step": 3 * epoch, "loss": loss, "valid_loss": valid_loss}))

    trainer = setup.trainer(model, cross_entropy)
    listener = Schedule(torch.optim.lr_scheduler.StepLR(trainer.optimizers[0], 1, 0.5), every="epoch")
    assert fit(trainer, batches, valid, epochs=3, accumulate=2, listeners=[listener]) == history
    assert_same_weights(model, expected)


def unit_gradient(model, x):
    return (model.w * x).mean()


def test_the_short_last_window_is_a_full_step(setup):
    model = Parameter(0.0)
    fit(setup.trainer(model, unit_gradient, sgd(model, 1.0)), [torch.ones(2)] * 5, epochs=1, accumulate=2)
    assert model.w.item() == pytest.approx(-3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 12), st.none() | st.integers(1, 5))
def test_steps_and_rows_fall_where_they_should(batches, accumulate, steps, every):
    model = Parameter(0.0)
    trainer = Setup(["cpu"]).trainer(model, unit_gradient, sgd(model, 1.0))
    data = [torch.ones(2)] * batches
    history = fit(trainer, data, data, steps=steps, accumulate=accumulate, validate_every=every, progress=False)
    per_epoch = math.ceil(batches / accumulate)
    ends = [*range(every or per_epoch, steps, every or per_epoch), steps]
    assert [(row["epoch"], row["step"]) for row in history] == [(math.ceil(end / per_epoch), end) for end in ends]
    assert [row["valid_loss"] for row in history] == pytest.approx([-end for end in ends])


def test_training_metrics_ignore_class_weights_and_whole_set_metrics_are_exact(setup):
    def loss_fn(model, labels):
        logits = model.w.expand(len(labels), 2)
        loss = torch.nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 3.0], device=labels.device))
        return Output(loss, metrics={"right": (labels == 0).double().mean()}, outputs=(logits.argmax(1), labels))

    model, data = Parameter([1.0, 0.0]), [torch.tensor([0, 0]), torch.tensor([1, 1])]
    metrics = {"precision": torchmetrics.Precision("multiclass", num_classes=2, average="macro")}
    [row] = fit(setup.trainer(model, loss_fn, sgd(model, 0.0)), data, data, epochs=1, metrics=metrics)
    assert (row["right"], row["valid_right"], row["valid_precision"]) == (0.5, 0.5, 0.25)


def test_a_skipped_step_reaches_no_listener_and_no_mean():
    model = Parameter(0.0)
    trainer = Setup(["cpu"] * 2).trainer(model, unit_gradient, sgd(model, 1.0), precision="fp16")
    schedule = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers[0], 0.5)
    data = [torch.ones(2), torch.tensor([1, math.inf]), torch.ones(2)]
    history = fit(trainer, data, epochs=1, listeners=[Schedule(schedule, every="step")])
    assert (history, model.w.item()) == ([{"epoch": 1, "step": 2, "loss": -0.5}], -1.5)


def test_a_run_that_can_never_step_ends():
    trainer = Trainer(model := mlp(), sgd(model), cross_entropy)
    with pytest.raises(RuntimeError, match="skipped"):
        fit(trainer, [(torch.ones(2, 4), torch.full((2,), -100))], steps=1, progress=False)


class Recorder(Listener):
    def __init__(self):
        self.heard = []

    def on_start(self, run):
        self.heard.append("start")

    def on_step(self, run):
        self.heard.append(run.steps)
        if run.steps == 3:
            run.stop()

    def on_metrics(self, run, metrics):
        self.heard.append(("row", metrics["added"]))

    def on_epoch(self, run):
        self.heard.append("epoch")

    def on_end(self, run):
        self.heard.append(("end", type(run.error)))


class Adder(Listener):
    def measure(self, run):
        return {"added": torch.tensor(10 * run.steps)}


def test_listeners_hear_the_same_from_fit_and_from_a_hand_written_loop():
    by_fit, by_hand, batches = Recorder(), Recorder(), labelled(2)
    fit(new_trainer(), batches, epochs=5, listeners=[by_fit, Adder()])
    with Run(new_trainer(), [by_hand, Adder()]) as run:
        for batch in batches * 2:
            run.train_batch(batch)
            run.step()
            if run.stopped:
                run.report()
                break
            if run.batch == 2:
                run.report()
                run.end_epoch()
    assert by_fit.heard == by_hand.heard == ["start", 1, 2, ("row", 20), "epoch", 3, ("row", 30), ("end", type(None))]


def test_an_error_ends_the_listeners_and_leaves_no_gradient():
    def batches():
        yield labelled(1)[0]
        raise Crash

    trainer, recorder = new_trainer(), Recorder()
    with pytest.raises(Crash):
        fit(trainer, batches(), epochs=1, accumulate=2, listeners=[recorder])
    assert recorder.heard == ["start", ("end", Crash)]
    assert not trainer.step()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "epochs= or steps="),
        ({"epochs": 1, "steps": 1}, "epochs= or steps="),
        ({"epochs": 0.5}, "epochs=0.5"),
        ({"epochs": 1, "accumulate": 0}, "accumulate=0"),
        ({"epochs": 1, "keep": 0}, "keep=0"),
        ({"epochs": 1, "save_seconds": -1}, "save_seconds"),
        ({"epochs": 1, "metrics": []}, "valid="),
        ({"epochs": 1, "listeners": [print]}, "not a listener"),
        ({"epochs": 1, "train": []}, "no batches"),
        ({"epochs": 2, "train": iter(labelled())}, "train is an iterator"),
        ({"epochs": 2, "valid": iter(labelled())}, "valid is an iterator"),
        ({"epochs": 1, "checkpoint": __file__}, "is a file"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, message):
    trainer = new_trainer()
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        fit(trainer, **{"train": labelled(), **arguments})
    assert trainer.steps == 0


def test_a_file_gets_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    history = fit(new_trainer(), dataset(), epochs=2)
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert len(lines) == 14
    assert all(line.isprintable() and "rows/s" in line and "left" in line for line in lines)
    assert f"loss {history[-1]['loss']:.4g}" in lines[-1]
    fit(new_trainer(), dataset(), epochs=1, progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    fit(new_trainer(), dataset(), epochs=2, accumulate=4)
    last = sys.stderr.getvalue().split("\r")[-1]
    assert all(part in last for part in ("100%|", "step 4/4", "loss", "rows/s", "00:00 left"))


@needs(["cuda:0"])
def test_fit_adds_no_wait_for_the_gpu(monkeypatch):
    trainer = Trainer(model := mlp(), sgd(model), cross_entropy, TrainingConfig(devices=["cuda:0"]))
    batches = [(x.cuda(), y.cuda()) for x, y in labelled(60)]
    train_batch(trainer, batches[0])
    trainer.step()

    class Strict(Listener):
        def on_step(self, run):
            torch.cuda.set_sync_debug_mode("error" if run.steps < 60 else "default")

        def on_end(self, run):
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr("abreast.trainer.runs.run._COLLECT_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    assert math.isfinite(fit(trainer, batches, epochs=1, listeners=[Strict()])[0]["loss"])
