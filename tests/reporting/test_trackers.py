"""What all trackers share. The real clients are in test_tracker_clients.py."""

import inspect
import logging
import math
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
import tomllib

import pytest
from packaging.requirements import Requirement

from runner.errors import UserError
from runner.reporting.logger import Logger
from runner.reporting.run import RunReporter
from runner.reporting.summary import new_summary
from runner.reporting.trackers import wandb_client
from runner.reporting.trackers.client import Job, Picture, Point
from runner.reporting.trackers.options import MlflowOptions, WandbOptions
from runner.reporting.trackers.redaction import redacted, redacted_config
from runner.reporting.trackers.tracker import Tracker, build_tracker
from runner.reporting.trackers.worker import Uploader
from tests.reporting.clients import FakeClient
from tests.reporting.samples import epoch, run_info
from tests.support import ROOT


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_API_KEY", "0123abcd")
    caplog.set_level(logging.INFO)


@pytest.fixture
def client(tmp_path):
    return FakeClient(tmp_path / "fake")


def row(number, attempt=0):
    return Point({"epoch": number, "train_seconds": number + attempt / 1000}, 5 * number, 0)


def loss(step):
    return Point({"running/train_loss": 1.0}, step, 0)


def serve(client, folder, *batches, history=()):
    """One process's part of a run, with the worker in this process. Returns its notes."""
    folder.mkdir(exist_ok=True)
    notes, job = [], Job(folder, folder.parent, folder.name, None, {}, list(history))
    Uploader("fake", client, job, lambda level, text: notes.append(text)).serve(iter(batches))
    return notes


def tracked_steps(client):
    """Each tracked run's steps: those of its rows, and those of its losses."""
    runs = {entry[0]: ([], []) for entry in client.read("create")}
    for run_id, step, figures in client.read("figures"):
        runs[run_id]["epoch" not in figures].append(step)
    return list(runs.values())


@pytest.mark.parametrize("seed", range(10))
def test_however_a_run_is_killed_its_one_tracked_run_has_each_step_once(tmp_path, client, seed):
    chance, saved = random.Random(seed), 0
    while True:
        reached = min(saved + chance.randint(1, 12), 30)
        points = [
            point for at in range(saved + 1, reached + 1) for point in (loss(at), row(at // 5))[: 2 - (at % 5 > 0)]
        ]
        history = [row(number + 1) for number in range(saved // 5)]
        arrived = points if reached == 30 else points[: chance.randint(0, len(points))]
        serve(client, tmp_path / "run", arrived, history=history)
        if reached == 30:
            break
        saved = chance.randint(max(saved, reached - reached % 5), reached)  # a checkpoint comes before each row
    [(rows, losses)] = tracked_steps(client)
    assert rows == [5, 10, 15, 20, 25, 30] and losses == sorted(set(losses)) and losses[-1] == 30


@pytest.mark.parametrize("history", [[row(1)], [row(1), row(2, attempt=1)], []], ids=["earlier", "other", "fresh"])
def test_a_run_that_leaves_its_epochs_behind_gets_a_new_tracked_run(tmp_path, client, history):
    serve(client, tmp_path / "run", [row(1), row(2), "completed"])
    notes = serve(client, tmp_path / "run", [loss(5 * len(history) + 2), "interrupted"], history=history)
    assert tracked_steps(client) == [([5, 10], []), ([point.step for point in history], [5 * len(history) + 2])]
    assert "has gone back" in notes[0] and client.read("create")[0][0] in notes[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [("move", None), ("copy", "is a copy"), ("empty", "Tracking in"), ("place", "is in here"), ("damage", "damaged")],
)
def test_which_folders_continue_a_tracked_run(tmp_path, client, change, reason):
    first, second = tmp_path / "first", tmp_path / "second"
    serve(client, first, [row(1), "interrupted"])
    if change != "empty":
        (shutil.copytree if change == "copy" else shutil.move)(first, second)
    if change == "damage":
        (second / "fake_run.json").write_text('{"id": ')
    client.place = "there" if change == "place" else "here"
    notes = serve(client, second, [row(2), "completed"], history=[row(1)])
    assert [rows for rows, _ in tracked_steps(client)] == ([[5], [5, 10]] if reason else [[5, 10]])
    assert (reason or "Continuing in") in notes[0]


def test_what_could_not_be_sent_is_sent_later_and_holds_nothing_else_up(tmp_path, client):
    client.faults = {"figures": ["raise", "exit"], "picture": ["raise"] * 9}
    batches = [row(1), Picture(tmp_path / "curves.png", 5)], [row(2)], [row(3), {"steps": 15}, "completed"]
    notes = serve(client, tmp_path / "run", *batches)
    assert tracked_steps(client) == [([5, 10, 15], [])]
    assert client.read()[-2:] == [["summary", {"steps": 15}], ["close", "completed"]]
    error = "ConnectionError: no way to https://me:***@example.invalid with ***"
    assert notes[1:] == [
        f"Could not send the figures to fake: {error}",
        f"Could not send curves.png to fake: {error}",
        "Sent the figures to fake after all.",
    ]


def track(folder, client, status="completed", timeout=600, meanwhile=lambda tracker: None):
    """A whole run, with the worker in its own process."""
    threads, tracker = set(threading.enumerate()), Tracker(MlflowOptions(timeout=timeout), client)
    tracker.start(run_info(folder, epochs=1, step=5))
    process = tracker._process
    try:
        meanwhile(tracker)
        tracker.log({"train_loss": math.inf, "loss_scale": None}, 10)
        tracker.log(epoch(2), 10)
        tracker.finish(new_summary(status, steps=10))
    finally:
        tracker.close()
        assert process.poll() is not None and set(threading.enumerate()) <= threads


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("It never happened.")


def test_a_client_cannot_reach_the_streams_or_the_generators(tmp_path, client, capfd):
    client.faults, before = {"create": ["meddle"]}, random.getstate()
    track(tmp_path, client, "failed")
    assert capfd.readouterr() == ("", "") and random.getstate() == before
    first, running, second = (entry[1:] for entry in client.read("figures"))
    assert (first[0], first[1]["val_acc1"], second[0], second[1]["val_acc1"]) == (5, 51, 10, 52)
    assert "val_acc5" not in second[1]
    assert list(running[1]) == ["running/train_loss"] and math.isnan(running[1]["running/train_loss"])
    assert client.read("close") == [["failed"]]


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("prompt", "failed: EOFError"), ("crash", "ended with code 7"), ("hang", "Gave up on mlflow after 0.5s")],
)
def test_a_client_that_never_starts_costs_one_warning(tmp_path, client, caplog, fault, warning):
    def flood(tracker):  # more than a pipe holds
        for step in range(3000):
            tracker.log({"train_loss": 1.0}, step)

    client.faults = {"create": [fault]}
    track(tmp_path, client, timeout=0.5 if fault == "hang" else 600, meanwhile=flood)
    [record] = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert warning in record.message


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_the_tracked_run_is_closed_after_a_scheduler_signals_everything_and_kills_the_run(tmp_path, client):
    tracker = Tracker(MlflowOptions(), client)
    tracker.start(run_info(tmp_path))
    until(lambda: client.read("config"))
    os.kill(tracker._process.pid, signal.SIGTERM)
    tracker.log(epoch(1), 5)
    tracker._writer.submit(tracker._process.stdin.close)  # which is all that the worker sees of a kill
    assert tracker._process.wait(120) == 0
    tracker.close()
    assert tracked_steps(client) == [([5], [])] and client.read("close") == [["unfinished"]]


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_logger_of_ones_own_that_fails_is_closed_once(tmp_path, client, caplog, fault):
    class Own(Logger):
        def start(self, run):
            client.note("start")

        def close(self):
            client.note("close")
            sys.exit(1)

    client.faults, reporter = {"start": [fault]}, RunReporter(Own(), {})
    reporter.start(run_info(tmp_path))
    reporter.close()
    assert client.read() == [["close"]]
    assert caplog.text.count("goes on without") == 1 and "hunter2" not in caplog.text and "0123abcd" not in caplog.text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql+psycopg2://me:p@ss/w:rd@db:5432/runs", "postgresql+psycopg2://me:***@db:5432/runs"),
        ("https://:secret@host", "https://:***@host"),
        ("postgresql://db/runs?user=me&password=secret&a=1", "postgresql://db/runs?user=me&password=***&a=1"),
        ("http://host:5000/team@home", None),
        ("sqlite:///C:/me@work/mlflow.db", None),
    ],
)
def test_a_password_in_an_address_is_hidden_and_is_refused_as_a_setting(text, shown):
    assert redacted(text) == (shown or text)
    if shown:
        with pytest.raises(UserError, match=r"^logger\.uri holds a password.*MLFLOW_TRACKING_URI\.$"):
            MlflowOptions(uri=text)
    else:
        assert MlflowOptions(uri=text).uri == text


def test_a_sweep_with_a_password_is_refused_before_it_writes_its_command(run_cli):
    run = run_cli("-m", "seed=0,1", "logger=mlflow", "logger.uri='postgresql://me:secret@127.0.0.1:1/runs'")
    assert run.code == 1
    assert "holds a password" in run.output
    assert not run.folder.exists()


def test_secret_settings_are_not_sent():
    config = {"dataset": {"token": "a", "db_password": "b", "pad_token": "c", "urls": ["ftp://me:d@host"], "size": 1}}
    sent = {"token": "***", "db_password": "***", "pad_token": "c", "urls": ["ftp://me:***@host"], "size": 1}
    assert redacted_config(config) == {"dataset": sent}


@pytest.mark.parametrize("settings", [{"project": "team/cats"}, {"tags": ("x" * 65,)}])
def test_what_wandb_would_refuse_is_refused_at_once(settings):
    with pytest.raises(UserError, match=f"logger.{next(iter(settings))}"):
        WandbOptions(**settings)


@pytest.mark.parametrize("options", [WandbOptions(), MlflowOptions()])
def test_a_missing_extra_is_named(monkeypatch, options):
    monkeypatch.setitem(sys.modules, options.kind, None)
    with pytest.raises(UserError, match=rf"logger={options.kind} needs .*\[{options.kind}\]"):
        build_tracker(options)


def test_the_wandb_extra_allows_no_release_that_lacks_a_name_in_use():
    last_without = {"teardown": "0.20.1"}  # read in the wheels. 0.19.0 has the others
    assert set(re.findall(r"\bwandb\.(\w+)\(", inspect.getsource(wandb_client))) == {
        "init",
        "Settings",
        "Image",
        *last_without,
    }
    [extra] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["wandb"]
    assert not any(version in Requirement(extra).specifier for version in last_without.values())
