"""Training on two cores, against the stock loop and a hand-tuned one."""

import pytest
import torch
from workloads import CPU

from abreast.config.cores import CoreLimit

pytestmark = pytest.mark.skipif(torch.get_num_threads() < 2, reason="needs two cores")


@pytest.mark.parametrize("name", ["resnet9", "transformer", "transformer-dropout", "mlp"])
def test_two_replicas_against_one_on_one_core(race, pool, name):
    work = CPU[name]
    batches = work.ready_batches()

    def on(cores, run):
        def limited():
            with CoreLimit(cores):
                run()

        return limited

    contenders = {
        "two replicas on threads": on(2, work.abreast(batches, devices=["cpu", "cpu"], executor=pool)),
        "one replica on one core": on(1, work.abreast(batches)),
    }
    race(contenders, targets={"one replica on one core": 1.6} if name in ("resnet9", "transformer") else {}, rounds=9)


@pytest.mark.parametrize(
    ("name", "replicas", "target"),
    [
        ("tabular-mlp", 1, 2.0),
        ("small-mlp", 1, 2.0),
        ("mlp", 2, None),
        ("resnet9", 2, 1.2),
        ("transformer", 2, None),
        ("transformer-dropout", 2, None),
        ("tiny-transformer", 1, None),
    ],
)
def test_an_epoch_with_replay(race, pool, name, replicas, target):
    work = CPU[name]
    ours = work.abreast(devices=["cpu"] * replicas, executor=pool, replay=True)
    race(
        {"replay": ours, "stock": work.stock_epoch(), "hand-tuned": work.tuned_epoch()},
        targets={"stock": target},
        rounds=9,
    )
    assert ours.trainer.replayed == ours.trainer.steps - 2


@pytest.mark.parametrize("name", ["mlp", "resnet9", "transformer", "tiny-transformer"])
def test_the_default_configuration(race, name):
    work = CPU[name]
    batches = work.ready_batches()
    race({"defaults": work.abreast(batches), "bare loop": work.plain(batches)}, targets={"bare loop": 0.95}, rounds=15)


@pytest.mark.parametrize("name", ["resnet9", "transformer"])
def test_replay_with_compile(race, pool, name):
    work = CPU[name]
    batches = work.ready_batches()
    contenders = {
        "two replicas, replay and compile": work.abreast(
            batches, devices=["cpu"] * 2, executor=pool, replay=True, compile=True
        ),
        "two replicas, compile": work.abreast(batches, devices=["cpu"] * 2, executor=pool, compile=True),
        "stock": work.plain(batches),
        "hand-tuned, torch.compile": work.plain(batches, tuned=True, compile_mode="default"),
    }
    race(contenders)
