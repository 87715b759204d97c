import itertools
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import resumable
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Parameter, Setup
from resumable import Crash, CrashAt, assert_identical, dataset, network, new_trainer, rows, train, train_with_files
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from abreast import Arrays, CSVLog, EarlyStopping, KeepBest, Listener, Output, RandomAccessDataset, Run, fit


def crash(folder, moments, listeners=(), **settings):
    for step in moments:
        with pytest.raises(Crash):
            train(folder, listeners=[*listeners, CrashAt(step)], **settings)


def saved(folder):
    return {file.name: file.read_bytes() for file in folder.glob("stage*.pt")}


def test_resuming_anywhere_gives_the_unbroken_run(setup, tmp_path):
    config = {"devices": setup.devices, "executor": setup.executor, "replay": setup.replay}
    crash(tmp_path, [7, 9, 10, 12], config=config, epochs=3)  # From an epoch's end, inside one, and twice in a row.
    assert_identical(train(tmp_path, config=config, epochs=3), train(config=config, epochs=3))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_under_replay_in_lower_precisions(tmp_path, pool, precision):
    config = {"devices": ["cpu", "cpu"], "executor": pool, "replay": True, "precision": precision, "clip_norm": 1.0}
    crash(tmp_path, [5, 10], config=config, epochs=3)
    assert_identical(train(tmp_path, config=config, epochs=3), train(config=config, epochs=3))


def convolutional():
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)
    return nn.Sequential(nn.Linear(4, 36), nn.Unflatten(1, (1, 6, 6)), *layers, nn.Flatten(), nn.Linear(32, 3))


def attentive():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Linear(4, 24), nn.Unflatten(1, (3, 8)), layer, nn.Flatten(), nn.Linear(24, 3))


@pytest.mark.parametrize("model", [convolutional, attentive])
def test_the_eager_batches_after_a_resume_equal_replayed_ones(tmp_path, pool, monkeypatch, model):
    monkeypatch.setattr(resumable, "network", model)
    config = {"devices": ["cpu", "cpu"], "executor": pool, "replay": True}
    crash(tmp_path, [9], config=config, epochs=3)
    assert_identical(train(tmp_path, config=config, epochs=3), train(config=config, epochs=3))


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(1, 4), st.none() | st.integers(1, 4), st.sets(st.integers(1, 8), min_size=1, max_size=3))
def test_a_run_that_is_extended_equals_one_that_never_ended(tmp_path_factory, accumulate, every, ends):
    folder = tmp_path_factory.mktemp("run")
    plan = {"accumulate": accumulate, "validate_every": every, "save_seconds": 600}
    for steps in [*sorted(ends), 9, 9]:
        result = train(folder, steps=steps, listeners=[CSVLog(folder / "a.csv")], **plan)
    assert_identical(result, train(steps=9, listeners=[CSVLog(folder / "b.csv")], **plan))
    assert (folder / "a.csv").read_text() == (folder / "b.csv").read_text()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), y


class OwnOrder:
    """Carries a state from one epoch to the next that nobody can save."""

    def __init__(self, seed=3):
        self.generator = random.Random(seed)

    def __iter__(self):
        x, y = rows(48)
        for start in self.generator.sample(range(0, 48, 8), 6):
            yield x[start : start + 8], y[start : start + 8]


ITERABLES = {
    "loader": lambda: DataLoader(Noisy(*rows()), 8, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(*rows()), 8, shuffle=True, generator=torch.Generator().manual_seed(2)),
    "lasting workers": lambda: DataLoader(Noisy(*rows()), 8, shuffle=True, num_workers=1, persistent_workers=True),
    "list": lambda: list(OwnOrder()),
    "own order": OwnOrder,
    "endless generator": lambda: itertools.chain.from_iterable(itertools.repeat(OwnOrder())),
}


@pytest.mark.parametrize("kind", ITERABLES)
def test_any_iterable_resumes(tmp_path, pool, kind):
    plan = {"config": {"executor": pool}, "data": ITERABLES[kind], "steps": 20}
    crash(tmp_path, [2, 7, 9, 10, 13], **plan)
    assert_identical(train(tmp_path, **plan), train(**plan))


def test_an_iterable_that_does_not_repeat_itself_is_refused(tmp_path):
    crash(tmp_path, [4], data=OwnOrder, epochs=2)
    before = saved(tmp_path)
    with pytest.raises(ValueError, match="does not give the batches"):
        train(tmp_path, data=lambda: OwnOrder(seed=5), epochs=2)
    assert saved(tmp_path) == before


def test_other_devices_train_on_the_remaining_rows(tmp_path):
    def run(devices, listeners):
        def loss_fn(model, batch):
            seen.extend(batch[0].tolist())
            return Output((model.w * batch[0]).mean(), weight=len(batch[0]))

        data = RandomAccessDataset(Arrays(torch.arange(30)), batch_size_per_device=2, shuffle=True)
        trainer = Setup(devices).trainer(Parameter(0.0), loss_fn)
        fit(trainer, data, epochs=1, checkpoint=tmp_path, save_seconds=0, listeners=listeners)

    seen = []
    with pytest.raises(Crash):
        run(["cpu"] * 2, [CrashAt(4)])
    del seen[12:]  # The fourth step was not saved.
    run(["cpu:0", "cpu:1", "cpu:2"], [])
    assert sorted(seen) == list(range(30))


def test_the_last_few_are_kept_and_a_damaged_one_is_passed_over(tmp_path, caplog):
    (tmp_path / "notes.pt").write_text("the user's")
    train(tmp_path, epochs=3, keep=2, save_seconds=600)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["notes.pt", "stage1-000002.pt", "stage1-000003.pt"]
    (tmp_path / "stage1-000003.pt").write_bytes(b"PK")
    assert_identical(train(tmp_path, epochs=4), train(epochs=4))
    assert "stage1-000003.pt is cut short" in caplog.text
    for name in saved(tmp_path):
        (tmp_path / name).write_bytes(b"PK")
    with pytest.raises(ValueError, match="damaged"):
        train(tmp_path, epochs=5)


@pytest.mark.parametrize("change", ["width", "activation", "rate"])
def test_another_models_checkpoint_is_refused_and_kept(tmp_path, change):
    fit(new_trainer(), dataset(), epochs=1, checkpoint=tmp_path)
    before, model = saved(tmp_path), network()
    if change == "width":
        model[4] = nn.Linear(8, 5)
    if change == "activation":
        model[2] = nn.Tanh()
    trainer = new_trainer(model)
    if change == "rate":
        trainer.optimizers = torch.optim.AdamW(model.parameters(), 0.5)
    with pytest.raises(ValueError, match="another model"):
        fit(trainer, dataset(), epochs=2, checkpoint=tmp_path)
    assert (saved(tmp_path), trainer.steps) == (before, 0)


def test_stages_share_a_folder_and_resume(tmp_path):
    def stages(folder, log, listeners=(), first_epochs=1):
        torch.manual_seed(1)
        trainer, data = new_trainer(), dataset()
        plan = {"checkpoint": folder, "save_seconds": 0, "listeners": [CSVLog(tmp_path / log), *listeners]}
        trainer.model[0].requires_grad_(False)
        history = fit(trainer, data, epochs=first_epochs, **plan)
        trainer.model[0].requires_grad_(True)
        trainer.optimizers = torch.optim.AdamW(trainer.model.parameters(), 0.001)
        return history + fit(trainer, data, epochs=2, **plan), trainer.model.state_dict()

    for step in (4, 7, 15):
        with pytest.raises(Crash):
            stages(tmp_path, "a.csv", [CrashAt(step)])
    expected = stages(None, "b.csv")
    assert [row["step"] for row in expected[0]] == [6, 12, 18]
    assert_identical(stages(tmp_path, "a.csv"), expected)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
    with pytest.raises(ValueError, match="later stage"):
        stages(tmp_path, "a.csv", first_epochs=2)


class StopAt(CrashAt):
    def on_step(self, run):
        if run.trainer.steps == self.step:
            run.stop()


@pytest.mark.parametrize("new_data", [dataset, ITERABLES["own generator"], OwnOrder])
@pytest.mark.parametrize("second_stage_was_saved", [False, True])
def test_a_stage_that_ends_inside_an_epoch_resumes(tmp_path, new_data, second_stage_was_saved):
    def stages(folder, listeners=()):
        torch.manual_seed(1)
        trainer, data = new_trainer(), new_data()
        fit(trainer, data, steps=99 if second_stage_was_saved else 8, checkpoint=folder, listeners=[StopAt(8)])
        trainer.optimizers = torch.optim.SGD(trainer.model.parameters(), 0.1)
        return fit(trainer, data, epochs=1, checkpoint=folder, listeners=listeners), trainer.model.state_dict()

    with pytest.raises(Crash):
        stages(tmp_path, [CrashAt(10)])
    if not second_stage_was_saved:
        (tmp_path / "stage2-000000.pt").unlink()
    assert_identical(stages(tmp_path), stages(None))


def test_a_peek_at_the_data_before_fit_is_not_resumed(tmp_path):
    def peeked():
        next(iter(data := dataset()))
        return data

    crash(tmp_path, [1], data=peeked, epochs=1)
    assert_identical(train(tmp_path, data=peeked, epochs=1), train(data=peeked, epochs=1))


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    first, second = (train(tmp_path, epochs=9, listeners=[EarlyStopping(patience=2, min_delta=9)]) for _ in range(2))
    assert len(first["history"]) == 3
    assert_identical(second, first)


def test_a_hand_written_loop_resumes(tmp_path):
    def loop(path, stop_at=None):
        torch.manual_seed(1)
        trainer, data = new_trainer(), dataset()
        run = Run(trainer)
        if path.exists():
            trainer.load(path, run=run, data=data)
        with run:
            while run.epoch < 2:
                for batch in trainer.iterate_dataset(data):
                    run.train_batch(batch)
                    run.step()
                    if run.steps == stop_at:
                        return trainer.save(path, run=run, data=data)
                run.report()
                run.end_epoch()
        return run.history, trainer.model.state_dict()

    loop(tmp_path / "a.pt", stop_at=6)
    loop(tmp_path / "a.pt", stop_at=8)
    assert_identical(loop(tmp_path / "a.pt"), loop(tmp_path / "b.pt"))


def test_sigterm_saves_at_the_end_of_the_step(tmp_path):
    class Terminate(Listener):
        def on_step(self, run):
            if run.steps == 8:
                signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, epochs=2, save_seconds=600, listeners=[Terminate()])
    assert signal.getsignal(signal.SIGTERM) == handler
    assert torch.load(tmp_path / max(saved(tmp_path)))["steps"] == 8
    assert_identical(train(tmp_path, epochs=2), train(epochs=2))


def test_fit_saves_from_any_thread(tmp_path, pool):
    assert_identical(pool.submit(train, tmp_path, epochs=1).result(), train(tmp_path, epochs=1))


@pytest.mark.timeout(300)
def test_a_process_that_is_killed_again_and_again_ends_as_the_unbroken_one(tmp_path, pool):
    folder, whole, generator = tmp_path / "killed", tmp_path / "whole", random.Random(0)
    command = [sys.executable, resumable.__file__, folder]
    for moment in ("saving", "any", "terminate", "saving", "any"):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            for _ in range(generator.randint(2, 12)):
                step = int(process.stdout.readline())
            for _ in range(20_000 if moment == "saving" else 0):
                if any(folder.glob(".stage*")):  # A checkpoint's draft.
                    break
            process.send_signal(signal.SIGTERM if moment == "terminate" else signal.SIGKILL)
            process.stdin.close()
            assert process.wait() == (143 if moment == "terminate" else -9), step
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    assert_identical(torch.load(folder / "result.pt"), train_with_files(whole, pool))
    assert (folder / "log.csv").read_text() == (whole / "log.csv").read_text()
    assert sorted(path.name for path in folder.glob("best/step*")) == sorted(p.name for p in whole.glob("best/*"))
    assert not any(folder.glob(".stage*"))


def test_a_checkpoint_of_format_1_opens_whole(tmp_path):
    """Never write the fixture anew: it stands for users' files. It was saved at step 8 of this same run."""
    fixture = Path(__file__).with_name("format1.pt")
    shutil.copy(fixture, tmp_path / "stage1-000000.pt")
    contents = torch.load(fixture, weights_only=True)

    class Inspect(Listener):
        def on_start(self, run):
            run.trainer.save(tmp_path / "again.pt", run=run)

    listeners = [CSVLog(tmp_path / "log.csv"), KeepBest(tmp_path), Inspect()]
    resumed = train(tmp_path, epochs=2, listeners=listeners)
    again = torch.load(tmp_path / "again.pt")
    assert_identical(again["model"], contents["model"])
    assert_identical(again["optimizers"][0]["state_dict"]["state"], contents["optimizers"][0]["state_dict"]["state"])
    assert again["generators"][0]["python"] == contents["generators"][0]["python"]
    for name in ("Schedule 1", "MovingAverage 1"):
        assert_identical(again["extras"]["run"]["listeners"][name], contents["extras"]["run"]["listeners"][name])
    assert resumed["history"][0] == contents["extras"]["run"]["history"][0]
    assert resumed["history"][1] == pytest.approx(train(epochs=2)["history"][1], rel=1e-4)
