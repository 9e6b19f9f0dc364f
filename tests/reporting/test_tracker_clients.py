"""The real clients: wandb offline, and MLflow on a local store."""

import json
import math
import os
import struct
from pathlib import Path

import pytest

from runner.reporting.trackers.client import Job, Picture, Point
from runner.reporting.trackers.mlflow_client import MlflowClient
from runner.reporting.trackers.options import MlflowOptions
from runner.reporting.trackers.worker import Uploader
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.reporting.clients import kept_local
from tests.support import TINY

pytestmark = pytest.mark.slow

RUN = (*TINY, "epochs=2", "log_every=3")


@pytest.fixture(autouse=True)
def nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with kept_local(tmp_path) as address:
        yield address


def wandb_records(path):
    """An offline run's log is in LevelDB's format: blocks of 32 KiB, of pieces that each have a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, records = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            record, pieces = Record.FromString(pieces), b""
            name = record.WhichOneof("record_type")
            records.setdefault(name, []).append(getattr(record, name))
        at += left if (left := -at % 32768) < 7 else 0
    return records


def unpacked(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_a_stopped_and_resumed_run_as_one(run_cli):
    with stopping_at(5):
        run = interrupted(run_cli(*RUN, "logger=wandb", "logger.project=cats", "logger.timeout=2000"), 5)
    completed(run_cli(f"resume={run.folder}", "optimizer.lr=0.03", pictures=True))

    logs = sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))
    parts, run_id = [*map(wandb_records, logs)], json.loads((run.folder / "wandb_run.json").read_text())["id"]
    named = [(part["run"][0].run_id, part["run"][0].project, part["run"][0].display_name) for part in parts]
    assert named == [(run_id, "cats", run.folder.name)] * 2
    assert [part["exit"][0].exit_code for part in parts] == [255, 0]
    configs = [unpacked(item for update in part["config"] for item in update.update) for part in parts]
    assert [config["optimizer"]["lr"] for config in configs] == [0.1, 0.03]
    assert ("*", "step") in [(metric.glob_name, metric.step_metric) for metric in parts[1]["metric"]]

    entries = [unpacked(entry.item) for part in parts for entry in part["history"]]
    assert [entry.step.num for part in parts for entry in part["history"]] == list(range(9))
    assert [entry["step"] for entry in entries if "running/train_loss" in entry] == [3, 4, 5, 6, 8]
    rows = [{key: value for key, value in entry.items() if key[0] != "_"} for entry in entries if "epoch" in entry]
    assert rows == [{key: float(cell) for key, cell in row.items() if cell} for row in run.metrics]
    assert (logs[1].parent / "files" / entries[-1]["curves.path"]).read_bytes() == (
        run.folder / "curves.png"
    ).read_bytes()
    summary = unpacked(item for update in parts[1]["summary"] for item in update.update)
    assert (summary["status"], summary["best_acc1"]) == ("completed", run.summary["best_acc1"])


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Shared, because setting one up takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/new/mlflow.db"


def tracked_runs(uri, experiment):
    import mlflow

    store = mlflow.MlflowClient(uri)
    return store, store.search_runs([store.get_experiment_by_name(experiment).experiment_id], order_by=["start_time"])


def curve(store, run, name):
    return sorted((metric.step, metric.value) for metric in store.get_metric_history(run.info.run_id, name))


def test_mlflow_gets_each_job_of_a_sweep_and_changes_no_result(run_cli, database):
    settings = "logger=mlflow", f"logger.uri={database}", "logger.timeout=2000", "logger.tags=[trial]"
    sweep = run_cli("-m", *RUN, "workers=1", *settings, "seed=0,1")
    assert sweep.code == 0, sweep.output
    alone = completed(run_cli(*RUN, "seed=1"))

    store, runs = tracked_runs(database, "runner")
    assert [(run.info.run_name, run.data.params["seed"]) for run in runs] == [("00_seed=0", "0"), ("01_seed=1", "1")]
    for run in runs:
        assert (run.info.status, run.data.tags["sweep"], run.data.tags["trial"]) == (
            "FINISHED",
            sweep.folder.name,
            "true",
        )
    for name in ("train_loss", "val_loss"):
        assert curve(store, runs[1], name) == [(int(row["step"]), float(row[name])) for row in alone.metrics]
    assert runs[1].data.metrics["final/val_acc1"] == alone.summary["val_acc1"]


def serve(folder, options, config, *messages, history=(), launched_in=None):
    folder.mkdir(exist_ok=True)
    notes, job = [], Job(folder, launched_in or folder.parent, folder.name, None, config, list(history))
    Uploader("mlflow", MlflowClient(options), job, lambda level, text: notes.append(text)).serve(iter([messages]))
    return notes


ROWS = [Point({"epoch": number, "train_seconds": 1.5, "val_mAP@.5": math.nan}, 5 * number, number) for number in (1, 2)]


def test_mlflow_continues_with_changed_settings_and_takes_awkward_ones(tmp_path, database):
    folder, options = tmp_path / "run", MlflowOptions(uri=database, experiment="resumed")
    (tmp_path / "curves.png").write_bytes(b"picture")
    awkward = {"classes": ["x" * 99] * 99, "a[0]": None, "../b": {}} | {f"key{index}": index for index in range(150)}
    statuses = []
    for lr, messages, history in (
        (0.1, [ROWS[0], {"status": "interrupted", "steps": 5}, "interrupted"], []),
        (0.2, [{"status": "failed", "steps": 5, "error": "e" * 9999}, "failed"], ROWS[:1]),
        (0.1, [ROWS[1], Picture(tmp_path / "curves.png", 10), {"steps": 10}, "completed"], ROWS[:1]),
    ):
        assert len(serve(folder, options, {"optimizer": {"lr": lr}} | awkward, *messages, history=history)) == 1
        store, [run] = tracked_runs(database, "resumed")
        statuses.append((run.info.status, run.data.tags["status"], run.data.tags.get("resumed.optimizer.lr")))
    assert statuses == [("KILLED", "interrupted", None), ("FAILED", "failed", "0.2"), ("FINISHED", "completed", "0.1")]
    params = run.data.params
    assert (params["optimizer.lr"], params["a_0_"], len(params["classes"]), len(params)) == ("0.1", "null", 6000, 154)
    assert curve(store, run, "epoch") == [(5, 1), (10, 2)] and math.isnan(run.data.metrics["val_mAP_.5"])
    assert Path(store.download_artifacts(run.info.run_id, "curves.png")).read_bytes() == b"picture"

    store.delete_run(run.info.run_id)
    assert "is no longer there" in serve(folder, options, {}, "completed", history=ROWS)[0]
    store, [run] = tracked_runs(database, "resumed")
    assert curve(store, run, "epoch") == [(5, 1), (10, 2)]


def test_mlflow_finds_a_relative_store_when_the_run_is_resumed_from_elsewhere(tmp_path):
    folder, options = tmp_path / "run", MlflowOptions(uri="store")
    serve(folder, options, {}, ROWS[0], "interrupted")
    serve(folder, options, {}, ROWS[1], "completed", history=ROWS[:1], launched_in=folder)
    store, [run] = tracked_runs((tmp_path / "store").as_uri(), "runner")
    assert curve(store, run, "epoch") == [(5, 1), (10, 2)] and not (folder / "store").exists()


def test_an_mlflow_server_that_is_away_is_reported_without_its_password(tmp_path, nowhere):
    os.environ.update(MLFLOW_TRACKING_URI=nowhere.replace("//", "//me:hunter2@"), MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    [note] = serve(tmp_path / "run", MlflowOptions(), {}, "completed")
    assert note.startswith("The run goes on without mlflow") and "127.0.0.1" in note and "hunter2" not in note
