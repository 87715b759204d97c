"""What only a GPU shows. The `setup` fixture runs the other training tests on GPUs too."""

import copy

import pytest
import torch
from reference import (
    Setup,
    abreast_loop,
    assert_same_weights,
    cross_entropy,
    labelled,
    logged,
    mlp,
    needs,
    plain_loop,
    regression,
    sgd,
    squared_error,
)

from abreast import Arrays, RandomAccessDataset, train_batch
from abreast.trainer.replicas import transfer

one_gpu = needs(["cuda:0"])
BUSY_CYCLES = 2_000_000_000  # About a second.


@one_gpu
@pytest.mark.parametrize("replay", [False, True])
def test_the_host_does_not_wait_for_the_gpu(replay, pool):
    trainer = Setup(["cuda:0"], pool, replay).trainer(mlp(), squared_error)
    batches = list(trainer.iterate_dataset(RandomAccessDataset(Arrays(*regression(1, rows=80)[0]), batch_size=8)))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    abreast_loop(trainer, batches)
    torch.cuda._sleep(BUSY_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    train_batch(trainer, batches[0])
    trainer.step()
    assert not busy.query()


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("devices", [pytest.param(d, marks=needs(d)) for d in (["cuda:0"] * 2, ["cuda:1", "cuda:0"])])
def test_work_follows_the_callers_stream(devices, replay, pool, float64):
    batches, expected = labelled(8), mlp()
    trainer = Setup(devices, pool, replay).trainer(copy.deepcopy(expected), cross_entropy)
    plain_loop(expected, sgd(expected), cross_entropy, batches)
    torch.cuda.synchronize(devices[0])
    with torch.cuda.stream(stream := torch.cuda.Stream(devices[0])):
        for x, y in batches:
            x, late = x.to(devices[0]), torch.zeros(x.shape, device=devices[0])
            torch.cuda._sleep(BUSY_CYCLES // 50)
            train_batch(trainer, (late.copy_(x), y))
            trainer.step()
    stream.synchronize()
    assert_same_weights(trainer.model, expected)


@one_gpu
def test_a_failed_capture_leaves_training_and_the_generator_working(float64, caplog):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * torch.ones(1000).to(batch[0].device).mean()

    trainer = Setup(["cuda:0"], replay=True).equals_plain_loop(mlp, loss_fn, labelled(8))
    assert (trainer.replayed, len(logged(caplog))) == (0, 1)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert len(torch.randn(8, device="cuda").unique()) == 8


@one_gpu
def test_an_optimizers_state_follows_the_model(float64):
    batches, expected = labelled(), mlp()
    model = copy.deepcopy(expected)
    optimizer = torch.optim.Adam(model.parameters())
    plain_loop(expected, torch.optim.Adam(expected.parameters()), cross_entropy, batches)
    plain_loop(model, optimizer, cross_entropy, batches[:2])
    abreast_loop(Setup(["cuda:0"]).trainer(model, cross_entropy, optimizer), batches[2:])
    assert_same_weights(model, expected)


def test_the_logic_around_nccl(monkeypatch):
    """Every device sends the same tensors, what none has stays None, and sums have their parameter's layout."""

    def reduce_add(inputs, destination):
        return [sum(column).contiguous() for column in zip(*inputs, strict=True)]

    monkeypatch.setattr(transfer.comm, "reduce_add_coalesced", reduce_add)
    parameters = [torch.ones(2), torch.ones(3), torch.ones(2, 3).T]
    parts = [[torch.ones(2), None, None], [torch.ones(2), None, torch.arange(6.0).view(2, 3).T], [None] * 3]
    sums = transfer._sum_over_gpus(parameters, {torch.device("cpu", index): part for index, part in enumerate(parts)})
    assert (sums[0].tolist(), sums[1], sums[2].tolist()) == ([2, 2], None, parts[1][2].tolist())
    assert sums[2].stride() == parameters[2].stride()
