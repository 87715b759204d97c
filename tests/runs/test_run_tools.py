"""The log file, the timings report, the learning-rate finder and the plots."""

import logging
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import Parameter, Setup, cross_entropy, labelled, mlp, needs
from resumable import assert_identical, dataset, new_trainer, rows
from torch.utils.data import DataLoader, TensorDataset

from abreast import LogFile, evaluate, find_learning_rate, fit, plot_history, plot_sweep
from abreast.trainer.timings import DeviceClock


def write_lines(path, process, barrier):
    def write(thread):
        for line in range(60):
            logging.getLogger("abreast").info("%d-%d-%d %s", process, thread, line, "x" * 50)

    with LogFile(path, max_bytes=4000, backups=100), ThreadPoolExecutor(3) as pool:
        barrier.wait()
        list(pool.map(write, range(3)))


def test_threads_and_processes_share_a_rotating_log(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    other = context.Process(target=write_lines, args=(tmp_path / "run.log", 1, barrier))
    other.start()
    write_lines(tmp_path / "run.log", 0, barrier)
    other.join()
    files = list(tmp_path.glob("run.log*"))
    messages = [line.partition("abreast: ")[2] for file in files for line in file.read_text().splitlines()]
    assert len(files) > 5
    expected = [f"{p}-{t}-{line} {'x' * 50}" for p in range(2) for t in range(3) for line in range(60)]
    assert sorted(messages) == sorted(expected)


def test_the_log_has_a_line_for_each_record_until_it_is_closed(tmp_path):
    logger = logging.getLogger("abreast")
    before = logger.level, list(logger.handlers)
    with LogFile(tmp_path / "logs" / "run.log"):
        fit(new_trainer(), dataset(), epochs=2)
        logger.warning("one\nINFO two\x1b[2J")
    logger.warning("afterwards")
    lines = (tmp_path / "logs" / "run.log").read_text().splitlines()
    assert len(lines) == 3
    assert "epoch 2  step 12  loss" in lines[1]
    assert lines[2].endswith(r"one\nINFO two\x1b[2J")
    assert (logger.level, logger.handlers) == before


@pytest.mark.parametrize(
    ("slow", "advice"),
    [("data_wait", "Data is the limit. Try executor="), ("forward_backward", "Compute"), ("update", "The update")],
)
def test_the_report_names_the_limit_without_warm_up_or_validation(monkeypatch, slow, advice):
    now = [0.0]

    def spend(part):
        now[0] += 100 if trainer.steps == 0 else 0.008 if part == slow else 0.001

    def batches():
        for batch in labelled(10):
            spend("data_wait")
            yield batch

    def loss_fn(model, batch):
        spend("forward_backward")
        return cross_entropy(model, batch)

    trainer = Setup(["cpu"]).trainer(mlp(), loss_fn)
    assert "No step" in str(trainer.timings)
    trainer.optimizers[0].register_step_post_hook(lambda *_: spend("update"))
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    fit(trainer, batches(), epochs=1, progress=False)
    evaluate(trainer, batches())
    parts = "data_wait", "forward_backward", "update"
    assert trainer.timings.per_step() == pytest.approx({part: 0.008 if part == slow else 0.001 for part in parts})
    assert all(text in str(trainer.timings) for text in ("10.00 ms a step", "80%", advice))


def test_a_devices_clock_is_read_late_and_counts_only_idle_waits():
    class Event:
        def __init__(self):
            self.at = next(moments)

        def query(self):
            return self.at <= reached

        def elapsed_time(self, end):
            assert end.query()
            return end.at - self.at

    moments, reached = iter([0, 2, 12, 12, 15]), 14
    clock = DeviceClock(Event)
    clock.mark("between")  # Not in a sample, so no event is made.
    clock.end_step(data_wait=1.0, sample_next=True)
    for part in ("between", "forward_backward", "between"):
        clock.mark(part)
    clock.end_step(data_wait=1.009, sample_next=False)
    assert clock.per_step() == {}
    reached = 15
    assert clock.per_step() == pytest.approx({"data_wait": 0.002, "forward_backward": 0.010, "update": 0.003})


@needs(["cuda:0"])
def test_a_gpus_work_is_counted_where_it_was_launched():
    def loss_fn(model, batch):
        torch.cuda._sleep(50_000_000)
        return cross_entropy(model, batch)

    trainer = Setup(["cuda:0"]).trainer(mlp(), loss_fn)
    fit(trainer, labelled(30), epochs=1)
    assert "Compute is the limit" in str(trainer.timings)


def loader():
    return DataLoader(TensorDataset(*rows()), 8, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("new_data", [dataset, loader])
def test_the_finder_leaves_no_trace(setup, new_data):
    def run(find):
        torch.manual_seed(1)
        trainer, data = new_trainer(devices=setup.devices, executor=setup.executor, replay=setup.replay), new_data()
        if find:
            find_learning_rate(trainer, data, steps=8)
        return fit(trainer, data, epochs=1), trainer.model.state_dict()

    assert_identical(run(find=True), run(find=False))


def test_the_finder_suggests_a_rate_that_converges(tmp_path):
    trainer = Setup(["cpu"]).trainer(Parameter(1.0), lambda model, x: (50 * model.w**2 * x).mean())
    sweep = find_learning_rate(trainer, [torch.ones(2)])
    assert 0.0005 < sweep.suggestion < 0.02 < sweep.rates[-1] < 1  # Gradient descent diverges above 0.02.
    assert list(plot_sweep(sweep, tmp_path / "sweep.png").axes[0].lines[0].get_ydata()) == sweep.losses
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_pairs_training_with_validation(tmp_path):
    history = [{"epoch": 1, "step": 5, "loss": 3.0}, {"epoch": 1, "step": 9, "loss": 2.0, "valid_loss": 4.0, "$_$": 1}]
    figure = plot_history(history, tmp_path / "history.svg")
    drawn = {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}
    assert drawn == {"loss": [[[5, 3], [9, 2]], [[9, 4]]], "$_$": [[[9, 1]]]}
