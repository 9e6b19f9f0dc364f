"""Waiting for data: its column, its warning and its place in a plan. The clock is a made-up one."""

import time
from types import SimpleNamespace

import pytest

from runner.data.batches import Batches
from runner.training.live import LiveStage
from runner.training.monitors import cure_for_waiting
from tests.hardware.runs import completed
from tests.support import TINY


@pytest.fixture
def pace(monkeypatch):
    """Only loading a batch and taking a step move the clock, by the seconds given."""
    now, load, step = [0.0], Batches.train_batches, LiveStage.train_step

    def at(loading, stepping):
        def batches(*arguments):
            for batch in load(*arguments):
                now[0] += loading
                yield batch

        def train_step(*arguments):
            now[0] += stepping
            return step(*arguments)

        monkeypatch.setattr(time, "perf_counter", lambda: now[0])
        monkeypatch.setattr(Batches, "train_batches", batches)
        monkeypatch.setattr(LiveStage, "train_step", train_step)

    return at


@pytest.mark.parametrize(("stepping", "warnings"), [(3, 1), (5, 0)])
@pytest.mark.slow_after(1)
def test_the_wait_is_logged_and_named_once_when_it_passes_a_fifth(run_cli, pace, stepping, warnings):
    pace(1, stepping)
    run = completed(run_cli(*TINY, "dataset.augment.crop=resized"))
    assert [float(row["data_wait_seconds"]) for row in run.metrics] == [4, 4, 4]
    assert (run.summary["data_wait_seconds"], run.summary["train_seconds"]) == (12, 12 + 12 * stepping)
    assert run.output.count("waits for its data") == run.output.count("Raise workers=0") == warnings


@pytest.mark.parametrize(
    ("workers", "threads", "cure"),
    [(2, None, "Raise workers=2"), (8, 1, "more cores"), (None, 2, "Add workers=8"), (None, None, "more cores")],
)
def test_the_cure_names_what_keeps_workers_below_the_ranks_eight_cores(workers, threads, cure):
    config = SimpleNamespace(workers=workers, device=SimpleNamespace(threads=threads))
    assert cure in cure_for_waiting(SimpleNamespace(needs_workers=True), config, 8)


@pytest.mark.parametrize(("loading", "seconds"), [(0.5, 12 * 0.5), (0.125, 12 * 0.25)])
def test_a_plan_goes_by_the_slower_of_the_loader_and_the_step(run_cli, pace, loading, seconds):
    pace(loading, 0.25)
    run = completed(run_cli(*TINY, "mode=plan"))
    (stage,) = run.summary["plan"]
    assert (stage["load_seconds"], stage["step_seconds"], stage["train_seconds"]) == (loading, 0.25, seconds)
    assert ("the loader is the slower" in run.output) == ("raise batch_size" in run.output) == (loading > 0.25)
