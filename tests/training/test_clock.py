"""`time=`, on a clock that only steps and validation move."""

import re
from types import SimpleNamespace

import pytest

from runner.training.forecast import Pace
from runner.training.live import LiveStage
from runner.training.loop import Trainer
from runner.utils.units import seconds_in
from tests.support import TINY

SMALL = (*(it for it in TINY if not it.startswith("epochs=")), "model.blocks=2", "dataset.train_samples=320")


@pytest.fixture
def machine(monkeypatch):
    """A step takes a second, and twice that from `slows_at` on. A validation takes two steps."""
    state = SimpleNamespace(now=0.0, slows_at=float("inf"), stops_at=float("inf"), factors=[], stalls={})
    train_step, evaluate, step = LiveStage.train_step, Trainer._evaluate, Trainer._step

    def spend(seconds):
        state.now += seconds * (2 if state.now >= state.slows_at else 1)

    def timed_step(self, batch, factor, number):
        spend(1 + state.stalls.pop(len(state.factors), 0))
        state.factors.append(factor)
        return train_step(self, batch, factor, number)

    def timed_scoring(*given, **more):
        spend(2 + state.stalls.pop("validation", 0))
        return evaluate(*given, **more)

    def stopping(self, batch):
        if state.now >= state.stops_at:
            self._stop.requested, state.stops_at = True, float("inf")
        return step(self, batch)

    monkeypatch.setattr(LiveStage, "train_step", timed_step)
    monkeypatch.setattr(Trainer, "_step", stopping)
    monkeypatch.setattr(Trainer, "_evaluate", timed_scoring)
    monkeypatch.setattr("runner.run.budget.measure_pace", lambda parts, _: Pace(1.3, parts.config.batch_size * 3e5, 1))
    for module in ("training.clock", "run.budget", "run.job"):
        monkeypatch.setattr(f"runner.{module}.time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr("runner.training.clock._ENDING_SECONDS", 0)
    return state


def completed(run):
    assert run.code == 0, run.output
    return run.summary


@pytest.mark.parametrize(
    ("text", "seconds"), [(45, 45), ("90s", 90), ("20m", 1200), ("1.5h", 5400), ("1d2h3m", 93_780)]
)
def test_a_time_is_read(text, seconds):
    assert seconds_in(text) == seconds


@pytest.mark.parametrize("text", ["0", "-5", "soon", "20x", "m", "0s", "true"])
@pytest.mark.slow_after(3)
def test_anything_else_is_refused(run_cli, text):
    run = run_cli(f"time={text}")
    assert run.code == 1 and f"Error: time={text}" in run.output.replace(".0", "")


@pytest.mark.parametrize("slows_at", [60, float("inf"), 10, 135])
@pytest.mark.slow_after(2)
def test_a_run_ends_on_time_with_its_rate_decayed_however_the_speed_changes(run_cli, machine, slows_at):
    machine.slows_at = slows_at
    completed(run_cli(*SMALL, "time=150", "scheduler=wsd"))
    assert machine.now == pytest.approx(150, abs=5)
    assert max(machine.factors) == 1 and machine.factors[-1] < 0.03


@pytest.mark.parametrize(
    "strategy",
    [
        "prune",
        "width",
        "depth",
        "channels sparse.score=magnitude",
        "rigl",
        "lottery sparse.rounds=1 sparse.rewind_step=3",
        "compound sparse.epochs_each_stage=[1,1,-1]",
        "width sparse.epochs_each_stage=[4,-1] epochs=10 dataset.train_samples=3200",
    ],
)
@pytest.mark.slow_after(2)
def test_a_strategy_reaches_its_end_in_time_and_repeats_by_steps(run_cli, machine, strategy):
    machine.slows_at, command = 50, (*SMALL, *f"sparse={strategy}".split())
    timed = completed(run_cli(*command, "time=200"))
    assert machine.now == pytest.approx(200, abs=10)
    again = completed(run_cli(*command, "time=200", *timed["repeat"]))
    assert again["repeat"] is None and again["steps"] == pytest.approx(timed["steps"], abs=1)
    assert timed["sparsity"] == pytest.approx({"pru": 0.9, "rig": 0.9, "lot": 0.2}.get(strategy[:3], 0), abs=0.01)
    assert [stage["name"] for stage in timed["stages"]] == [stage["name"] for stage in again["stages"]]


@pytest.mark.parametrize("stall", [{10: 20}, {"validation": 20}])
@pytest.mark.slow_after(1)
def test_one_stall_costs_its_own_time_and_ends_nothing_early(run_cli, machine, stall):
    machine.stalls = stall
    run = run_cli(*SMALL, "time=200", "sparse=prune")
    ramp_done = (40 / completed(run)["steps"] - 0.1) / 0.6
    assert float(run.metrics[1]["sparsity"]) == pytest.approx(0.9 * (1 - (1 - ramp_done) ** 3), abs=0.08)
    assert machine.now == pytest.approx(200, abs=5)


def test_a_moving_average_that_is_the_result_is_not_validated_again(run_cli, machine, monkeypatch):
    monkeypatch.setattr("runner.training.results.score_weights", None)
    run = run_cli(*SMALL, "time=60", "ema.decay=0.9", "objective=ema_val_acc1")
    assert completed(run)["val_acc1"] == pytest.approx(max(float(row["ema_val_acc1"]) for row in run.metrics))


@pytest.mark.slow
def test_small_images_that_a_preset_chose_end_in_time_and_repeat_by_steps(run_cli, machine, monkeypatch):
    monkeypatch.setattr("runner.run.budget.measure_pace", lambda parts, _: Pace(1, parts.config.batch_size * 3e6, 2))
    photos = "dataset.image_size=96", "dataset.augment.crop=resized", "dataset.train_samples=2000", "model.width=4"
    command = (*SMALL, *photos, "preset=auto", "time=200")
    timed = completed(run_cli(*command))
    assert machine.now == pytest.approx(200, abs=10)
    for summary in (timed, again := completed(run_cli(*command, *timed["repeat"]))):
        assert [stage["name"] for stage in summary["stages"]] == ["32 px", "48 px", "64 px", "full size"]
    assert again["steps"] == timed["steps"]


def test_a_squeezed_rigl_run_still_rewires(run_cli, machine):
    assert completed(run_cli(*SMALL, "sparse=rigl", "epochs=200", "time=50"))["rewired_weights"] > 0


def test_a_stated_schedule_is_squeezed_whole(run_cli, machine):
    schedule = "epochs=90", "scheduler=step", "scheduler.step_size=30"
    summary = completed(run_cli(*SMALL, *schedule, "time=100"))
    counts = [sum(factor == pytest.approx(level) for factor in machine.factors) for level in (1, 0.1, 0.01)]
    assert counts == pytest.approx([summary["steps"] / 3] * 3, abs=2)
    size = float(next(it for it in summary["repeat"] if "step_size" in it).partition("=")[2])
    assert size == pytest.approx(summary["steps"] / 3 / 20, abs=0.01)


def test_time_already_spent_counts_after_a_resume_and_more_can_be_given(run_cli, machine):
    machine.stops_at = 45
    run = run_cli(*SMALL, "time=100", "sparse=prune")
    assert run.summary["status"] == "interrupted"
    machine.now += 1000  # while it was stopped
    assert completed(run_cli(f"resume={run.folder}"))["sparsity"] == pytest.approx(0.9, abs=0.01)
    assert machine.now == pytest.approx(1100, abs=5)
    assert "give it more time" in run_cli(f"resume={run.folder}").output
    for change, cure in (("epochs=9", "Change time"), ("time=null", "Leave time= out"), ("time=50", "too short")):
        assert cure in run_cli(f"resume={run.folder}", change).output
    completed(run_cli(f"resume={run.folder}", "time=150"))
    assert machine.now == pytest.approx(1150, abs=5) and machine.factors[-1] < 0.01


def test_a_budget_that_is_too_short_is_refused_with_one_that_will_do(run_cli, machine):
    refused = run_cli(*SMALL, "time=10")
    assert refused.code == 1 and not machine.factors
    least = refused.output.rpartition("Give ")[2].split()[0]
    assert completed(run_cli(*SMALL, least))["steps"] >= 20


@pytest.mark.slow
def test_a_sweep_gives_each_job_the_whole_budget_and_gathers_the_seeds(run_cli, machine):
    sweep = run_cli("-m", *SMALL, "preset=auto", "sparse=none,prune", "seed=0,1", "time=60")
    assert sweep.code == 0 and sweep.output.count(" 0,1 ") == 2 and "leads the second by" in sweep.output
    assert machine.now == pytest.approx(240, abs=15)


@pytest.mark.slow
def test_ranks_agree_on_the_real_clock(run_cli):
    summary = completed(run_cli(*SMALL, "devices=2", "sparse=width", "time=45"))
    assert [stage["name"] for stage in summary["stages"]] == ["width 50%", "full size"]


def test_the_progress_line_follows_an_epoch_that_has_grown(run_cli, machine, monkeypatch):
    monkeypatch.setattr("runner.reporting.console.SECONDS_BETWEEN_LINES", 0)
    run = run_cli(*SMALL, "dataset.train_samples=1600", "time=40")
    places = [tuple(map(int, each)) for each in re.findall(r"step (\d+)/(\d+)", run.output)]
    assert places[0][1] < places[-1][1] == places[-1][0] and all(step <= steps for step, steps in places)
