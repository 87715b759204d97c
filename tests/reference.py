"""The plain one-device loop that Abreast must equal, and small models to run in it."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from abreast import Output, Trainer, TrainingConfig, WholeBatch, train_batch


def needs(devices):
    gpus = max((torch.device(name).index + 1 for name in devices if name.startswith("cuda")), default=0)
    return pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")


def logged(caplog):
    return [record.message for record in caplog.records if record.name == "abreast"]


def sgd(model, lr=0.1, **settings):
    return torch.optim.SGD(model.parameters(), lr=lr, **settings)


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def labelled(count=6, rows=5):
    return [(torch.randn(rows, 4), torch.randint(3, (rows,))) for _ in range(count)]


def regression(count=6, rows=5):
    return [(torch.randn(rows, 4), torch.randn(rows, 3)) for _ in range(count)]


class Parameter(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(value))


def plain_loss(loss_fn, model, batch):
    result = loss_fn(model, batch)
    if isinstance(result, WholeBatch):
        result = result.fn(*result.tensors)
    return result.loss if isinstance(result, Output) else result


def plain_loop(model, optimizer, loss_fn, batches, edit=None, clip_norm=None):
    losses = []
    for step, batch in enumerate(batches):
        if edit:
            edit(step, model, optimizer)
        model.zero_grad()
        loss = plain_loss(loss_fn, model, batch)
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses


def abreast_loop(trainer, batches, edit=None):
    losses = []
    for step, batch in enumerate(batches):
        if edit:
            edit(step, trainer.model, trainer.optimizers[0])
        losses.append(train_batch(trainer, batch).loss)
        assert trainer.step()
    return [loss.item() for loss in losses]


def allowing_for_a_gpu(tolerance, model):
    """A CUDA graph takes the learning rate as a float32 tensor."""
    return max(tolerance, 1e-6) if tolerance and next(model.parameters()).is_cuda else tolerance


def assert_same_weights(model, expected, tolerance=1e-9):
    tolerance = allowing_for_a_gpu(tolerance, model)
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance, check_device=False
    )


@dataclass
class Setup:
    devices: list[str]
    executor: ThreadPoolExecutor | None = None
    replay: bool = False

    def trainer(self, model, loss_fn, optimizer=None, **settings):
        config = TrainingConfig(devices=self.devices, executor=self.executor, replay=self.replay, **settings)
        return Trainer(model, optimizer or sgd(model), loss_fn, config)

    def equals_plain_loop(self, make, loss_fn, batches, optimizer=sgd, edit=None, tolerance=1e-9, **settings):
        """Trains `make()` both ways, compares losses and weights, and returns the trainer."""
        torch.manual_seed(1)
        expected = make()
        clip_norm = settings.get("clip_norm")
        losses = plain_loop(expected, optimizer(expected), loss_fn, copy.deepcopy(batches), edit, clip_norm)
        torch.manual_seed(1)
        model = make()
        trainer = self.trainer(model, loss_fn, optimizer(model), **settings)
        tolerance = allowing_for_a_gpu(tolerance, model)
        assert abreast_loop(trainer, batches, edit) == pytest.approx(losses, rel=tolerance, abs=tolerance)
        assert_same_weights(model, expected, tolerance)
        return trainer

    def refuses(self, model, loss_fn, batch, message):
        before = copy.deepcopy(model)
        trainer = self.trainer(model, loss_fn)
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            train_batch(trainer, batch)
        assert not trainer.step()
        assert_same_weights(model, before, 0)
