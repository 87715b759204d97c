"""Each service in its real local or offline mode, in a run that crashes after it has logged past its checkpoint."""

import json
import subprocess
import sys

import pytest
from resumable import Crash, CrashAt, train

from abreast import MLflowLog, TensorBoardLog, WandbLog


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in {**settings, "WANDB_MODE": "offline"}.items():
        monkeypatch.setenv(name, value)


def crash_and_resume(folder, new_log):
    with pytest.raises(Crash):
        train(folder / "run", epochs=3, save_seconds=600, listeners=[new_log(), CrashAt(11)])
    log = new_log()
    history = train(folder / "run", epochs=3, save_seconds=600, listeners=[log])["history"]
    return log, [(row["step"], pytest.approx(row["valid_loss"])) for row in history]


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    _, rows = crash_and_resume(tmp_path, lambda: TensorBoardLog(tmp_path / "events", every=2))
    events = EventAccumulator(str(tmp_path / "events"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars("valid_loss")] == rows
    rates = [(step, pytest.approx(0.01 * 0.97**step)) for step in range(2, 19, 2)]
    assert [(event.step, event.value) for event in events.Scalars("learning_rate")] == rates


def test_mlflow(tmp_path):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    log, rows = crash_and_resume(tmp_path, lambda: MLflowLog("tests", tracking_uri=uri, params={"width": 8}, every=2))
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params) == (log.run_id, "FINISHED", {"width": "8"})
    assert [(metric.step, metric.value) for metric in client.get_metric_history(log.run_id, "valid_loss")] == rows
    assert [metric.step for metric in client.get_metric_history(log.run_id, "step_loss")] == list(range(2, 19, 2))


def wandb_rows(path):
    """A file is a 7-byte header, then records that each follow a checksum, a length and a type, as in LevelDB's log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = path.read_bytes(), 7
    assert len(data) < 2**15  # One block, so no record is in pieces.
    while place < len(data):
        end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
        items = Record.FromString(data[place + 7 : end]).history.item
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        place = end


def test_weights_and_biases(tmp_path):
    import wandb

    try:
        log, rows = crash_and_resume(tmp_path, lambda: WandbLog(project="tests", mode="offline", every=6))
    finally:
        wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{log.run_id}.wandb"}
    logged = [(row["step"], row["valid_loss"]) for file in files for row in wandb_rows(file) if "valid_loss" in row]
    assert sorted(logged) == rows


def test_extras_are_imported_only_where_used_and_a_missing_one_is_named():
    script = """
import sys, abreast
extras = ["matplotlib", "mlflow", "psutil", "tensorboard", "wandb"]
assert not sys.modules.keys() & extras, sys.modules.keys() & extras
sys.modules.update(dict.fromkeys(extras))
calls = [lambda: abreast.plot_history([{"epoch": 1, "loss": 1}]), abreast.MLflowLog, abreast.MemoryUse]
for call in [*calls, lambda: abreast.TensorBoardLog("events"), abreast.WandbLog]:
    try:
        call()
    except ModuleNotFoundError as error:
        assert f"pip install {extras.pop(0)}" in str(error)
assert not extras
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
