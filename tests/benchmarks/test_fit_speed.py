"""`fit` against the hand-written loop and Lightning, and its accuracy on Fashion-MNIST."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import CPU, loss_fn

from abreast import Arrays, CSVLog, RandomAccessDataset, fit

EPOCHS = 3


class Terminal(io.StringIO):
    """Makes every contender draw its bar."""

    def isatty(self):
        return True


def with_fit(work, folder, **settings):
    trainer = work.abreast(**settings).trainer
    data = RandomAccessDataset(Arrays(*work.data()), batch_size=work.batch_size, shuffle=True)
    return lambda: fit(trainer, data, epochs=EPOCHS, listeners=[CSVLog(folder / "log.csv")])


@pytest.mark.parametrize("replay", [False, True])
def test_fit_against_the_hand_written_loop(race, tmp_path, monkeypatch, replay):
    monkeypatch.setattr(sys, "stderr", Terminal())
    work = CPU["small-mlp"]
    epoch = work.abreast(replay=replay)
    contenders = {
        "fit, with its bar and CSV log": with_fit(work, tmp_path, replay=replay),
        "hand-written loop": lambda: [epoch() for _ in range(EPOCHS)],
    }
    race(contenders, targets={"hand-written loop": 0.95}, rounds=11)
    assert "rows/s" in sys.stderr.getvalue()


@pytest.mark.parametrize("replay", [False, True])
def test_fit_against_lightning(race, tmp_path, monkeypatch, replay):
    lightning = pytest.importorskip("lightning.pytorch")
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setattr(sys, "stderr", Terminal())
    work = CPU["small-mlp"]
    loader = DataLoader(TensorDataset(*work.data()), work.batch_size, shuffle=True)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.model()

        def training_step(self, batch):
            loss = loss_fn(self.model, batch)
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def with_lightning(**settings):
        module, common = Module(), {"accelerator": "cpu", "max_epochs": EPOCHS, "enable_checkpointing": False}
        return lambda: lightning.Trainer(**common, enable_model_summary=False, **settings).fit(module, loader)

    contenders = {
        "fit, with its bar and CSV log": with_fit(work, tmp_path, replay=replay),
        "Lightning, with its bar and CSV log": with_lightning(logger=lightning.loggers.CSVLogger(tmp_path)),
        "Lightning, barebones": with_lightning(barebones=True),
    }
    race(contenders, targets={"Lightning, with its bar and CSV log": 2.0}, rounds=5)


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist")
def test_fashion_mnist_accuracy(report, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "fashion_mnist.py", "--out", tmp_path]
    last_line = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1]
    report(last_line)
    assert float(last_line.rpartition(": ")[2]) >= 0.916  # The data set's own figure for two convolutions with pooling.
