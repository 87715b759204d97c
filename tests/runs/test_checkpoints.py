import errno
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import Parameter, abreast_loop, cross_entropy, labelled, mlp, needs
from resumable import assert_identical, network, new_trainer
from torch import nn

from abreast import Trainer, TrainingConfig, train_batch
from abreast.trainer.checkpoint import snapshot


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def state_of(trainer):
    state = snapshot(trainer, {})
    moments = [entry["state_dict"]["state"] for entry in state["optimizers"]]
    return state["model"], moments, state["steps"], state["generators"][0]["torch"]


def trained(**config):
    trainer = new_trainer(**config)
    abreast_loop(trainer, labelled(3, rows=6))
    return trainer


def assert_refused(trainer, path, message, **extras):
    before = state_of(trainer)
    with pytest.raises(ValueError, match=message):
        trainer.load(path, **extras)
    assert_identical(state_of(trainer), before)


@pytest.mark.parametrize("into_the_same_trainer", [False, True])
def test_a_loaded_trainer_goes_on_bit_for_bit(setup, tmp_path, into_the_same_trainer):
    config = {"devices": setup.devices, "executor": setup.executor, "replay": setup.replay}
    trainer, batches = trained(**config), labelled(5, rows=6)
    trainer.save(tmp_path / "a.pt")
    abreast_loop(trainer, batches)
    expected = state_of(trainer), random.random(), np.random.rand()
    other = trainer if into_the_same_trainer else new_trainer(**config)
    other.load(tmp_path / "a.pt")
    abreast_loop(other, batches)
    assert_identical((state_of(other), random.random(), np.random.rand()), expected)


def test_saving_before_the_first_step_changes_nothing(setup, tmp_path):
    model = Parameter(0.0)
    trainer = setup.trainer(model, lambda model, x: (model.w * x).mean(), torch.optim.Adam(model.parameters(), 0.1))
    trainer.save(tmp_path / "a.pt")
    trainer.load(tmp_path / "a.pt")
    abreast_loop(trainer, [torch.ones(4)])
    assert model.w.item() == pytest.approx(-0.1)


def test_saving_between_a_batch_and_its_step_is_refused_and_loading_discards_the_batch(tmp_path):
    trainer = trained()
    trainer.save(tmp_path / "a.pt")
    train_batch(trainer, labelled(1)[0])
    with pytest.raises(RuntimeError, match=r"trainer\.step\(\)"):
        trainer.save(tmp_path / "b.pt")
    trainer.load(tmp_path / "a.pt")
    assert not trainer.step()


def test_the_loss_scale_is_restored(tmp_path):
    trainer, other = new_trainer(precision="fp16"), new_trainer(precision="fp16")
    for batch in labelled(12):
        train_batch(trainer, batch)
        trainer.step()
    trainer.save(tmp_path / "a.pt")
    other.load(tmp_path / "a.pt")
    assert vars(other._update.loss_scale) == vars(trainer._update.loss_scale) != {"value": 2**16, "good_steps": 0}


def test_optimizer_state_follows_names_not_places(tmp_path):
    def adam(model, order):
        return Trainer(model, torch.optim.Adam(list(model.parameters())[::order]), cross_entropy)

    first, second = (adam(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), order) for order in (1, -1))
    abreast_loop(first, labelled())
    first.save(tmp_path / "a.pt")
    second.load(tmp_path / "a.pt")
    batches = labelled()
    abreast_loop(first, batches)
    abreast_loop(second, batches)
    assert_identical(second.model.state_dict(), first.model.state_dict())


def test_a_cut_or_changed_file_is_refused(tmp_path):
    source, path = trained(), tmp_path / "a.pt"
    source.save(path)
    whole = path.read_bytes()
    place = whole.index(source.model[0].weight.detach().numpy().tobytes())
    for damaged in (b"", whole[: len(whole) // 2], whole[:-9], whole[:place] + b"\xff\xfe" + whole[place + 2 :]):
        path.write_bytes(damaged)
        assert_refused(trained(), path, "damaged")


def test_a_file_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"format": "abreast checkpoint", "version": 1, "model": MakesAFolder()}, tmp_path / "a.pt")
    assert_refused(trained(), tmp_path / "a.pt", "plain values")
    assert not (tmp_path / "made").exists()


def test_what_does_not_fit_is_refused_and_leaves_no_trace(tmp_path):
    path = tmp_path / "a.pt"
    trained().save(path, first=Holder(1))
    wider = network()
    wider[4] = nn.Linear(8, 5)
    assert_refused(trained(model=wider), path, "another model")

    trainer, first = trained(), Holder(2)
    assert_refused(trainer, path, "no extra named 'second'", first=first, second=Holder(3))
    assert first.value == 2
    trainer.optimizers = torch.optim.SGD(trainer.model.parameters())
    assert_refused(trainer, path, "optimizers are")
    trainer.optimizers = torch.optim.AdamW(trainer.model[0].parameters())
    assert_refused(trainer, path, "other parameters")

    torch.save({**torch.load(path), "version": 2}, path)
    assert_refused(trainer, path, "Upgrade")
    trainer.export(path)
    assert_refused(trainer, path, "load_state_dict")


def test_numpy_numbers_are_saved_and_other_objects_are_refused_at_once(tmp_path):
    trainer, path, loaded = trained(), tmp_path / "a.pt", Holder(None)
    trainer.optimizers[0].param_groups[0]["lr"] = np.float64(0.5)
    trainer.save(path, held=Holder([np.float32(2), np.int64(3)]))
    for value in (Path("somewhere"), lambda: 0):
        with pytest.raises(TypeError, match="without running code"):
            trainer.save(path, held=Holder(value))
    trainer.load(path, held=loaded)
    assert loaded.value == [2.0, 3]
    assert list(tmp_path.iterdir()) == [path]


def test_running_out_of_room_keeps_the_earlier_file(tmp_path):
    resource = pytest.importorskip("resource")
    trainer, path = trained(), tmp_path / "a.pt"
    trainer.save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            trainer.save(path, large=Holder(torch.zeros(2**23)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_saves_draft_is_removed_once_it_is_old(tmp_path):
    for name in ("old", "new"):
        (tmp_path / f".a.pt.{name}.unfinished").touch()
    os.utime(tmp_path / ".a.pt.old.unfinished", (0, 0))
    trained().save(tmp_path / "a.pt")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".a.pt.new.unfinished", "a.pt"]


def test_an_export_loads_in_plain_pytorch(setup, tmp_path):
    trainer, plain = setup.trainer(mlp(), cross_entropy), mlp()
    abreast_loop(trainer, labelled())
    trainer.export(tmp_path / "model.pt")
    weights = torch.load(tmp_path / "model.pt", weights_only=True)
    assert all(tensor.is_cpu for tensor in weights.values())
    plain.load_state_dict(weights)
    assert_identical(plain.state_dict(), trainer.model.cpu().state_dict())
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        assert not any(b"abreast" in archive.read(name) for name in archive.namelist())


@needs(["cuda:0"])
@pytest.mark.parametrize(("saver", "loader"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
def test_a_checkpoint_moves_between_kinds_of_device(tmp_path, float64, saver, loader):
    def adam(device):
        model = mlp()
        config = TrainingConfig(devices=[device], replay=True)
        return Trainer(model, torch.optim.Adam(model.parameters()), cross_entropy, config)

    first, second, batches = adam(saver), adam(loader), labelled()
    abreast_loop(first, batches)
    first.save(tmp_path / "a.pt")
    second.load(tmp_path / "a.pt")
    assert abreast_loop(second, batches) == pytest.approx(abreast_loop(first, batches), rel=1e-6)
