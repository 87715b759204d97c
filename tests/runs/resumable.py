"""A small run with everything that a resume must bring back. As a script, it is the process that tests kill."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import Arrays, CSVLog, KeepBest, Listener, MovingAverage, RandomAccessDataset, Schedule, fit


class Crash(Exception):
    pass


class CrashAt(Listener):
    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.trainer.steps == self.step:
            raise Crash


class PrintSteps(Listener):
    """Waits for its input to close after 16 steps, so that the run cannot end before it is killed."""

    def on_start(self, run):
        self.first = run.steps

    def on_step(self, run):
        print(run.steps, flush=True)
        if run.steps == self.first + 16:
            sys.stdin.read()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def loss_fn(model, batch):
    logits = model(batch[0])
    accuracy = (logits.argmax(1) == batch[1]).to(logits.dtype).mean()
    return abreast.Output(F.cross_entropy(logits, batch[1]), metrics={"accuracy": accuracy})


def jitter(batch, generator):
    return batch[0] + 0.1 * torch.randn(batch[0].shape, generator=generator), batch[1]


def rows(count=44):
    generator = torch.Generator().manual_seed(7)
    return torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)


def dataset():
    """Six batches, the last of them short."""
    return RandomAccessDataset(Arrays(*rows()), batch_size=8, shuffle=True, transform=jitter)


def new_trainer(model=None, **config):
    model = model or network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return abreast.Trainer(model, optimizer, loss_fn, abreast.TrainingConfig(**{"devices": ["cpu"], **config}))


def train(folder=None, *, config=None, data=dataset, listeners=(), **settings):
    """Starts as a new process would. Returns all that the run has made."""
    torch.manual_seed(1)
    random.seed(1)
    trainer = new_trainer(**config or {})
    average = MovingAverage(trainer.model, 0.9)
    schedule = Schedule(torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers[0], 0.97), every="step")
    valid = RandomAccessDataset(Arrays(*rows(10)), batch_size=6)
    settings = {"checkpoint": folder, "save_seconds": 0, "progress": False, **settings}
    history = fit(trainer, data(), valid, listeners=[schedule, average, *listeners], **settings)
    return {"weights": trainer.model.state_dict(), "average": average.model.state_dict(), "history": history}


def train_with_files(folder, pool, listeners=()):
    listeners = [CSVLog(folder / "log.csv"), KeepBest(folder / "best", n=2), *listeners]
    config = {"devices": ["cpu", "cpu"], "executor": pool, "replay": True}
    return train(folder, config=config, epochs=15, listeners=listeners)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


if __name__ == "__main__":
    with ThreadPoolExecutor(4) as executor:
        out = Path(sys.argv[1])
        torch.save(train_with_files(out, executor, [PrintSteps()]), out / "result.pt")
