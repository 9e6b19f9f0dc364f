"""Whatever happens to one check, the others get their turn and the report is written."""

import json
from functools import partial
from unittest import mock

import pytest

from runner import check as supervisor
from runner.check.catalog import CHECKS, Check


@pytest.fixture
def check(run_cli):
    def run(*arguments, **functions):
        functions = {"versions": "passes", "device": "passes"} | functions
        stand_ins = {name: Check(f"tests.check.stand_ins:{function}") for name, function in functions.items()}
        with mock.patch.dict(CHECKS, stand_ins, clear=True):
            ran = run_cli("mode=check", *arguments)
        report = json.loads((ran.folder / "check.json").read_text(), parse_constant=pytest.fail)
        assert "Traceback" not in ran.output and report["status"] == ran.summary["status"]
        return ran, {result["name"]: result for result in report["checks"]}

    return run


def statuses(results):
    return " ".join(result["status"] for result in results.values())


@pytest.mark.slow
def test_a_hang_fails_alone_and_shows_where_but_a_slow_check_passes(check, monkeypatch):
    add = supervisor.Report.add

    def add_and_set_patience(self, *result):
        """Short only for the two checks on trial, since a worker may be slow to start on a busy machine."""
        add(self, *result)
        monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 3 if self.pending[:1] in (["slow"], ["stuck"]) else 60)

    monkeypatch.setattr(supervisor.Report, "add", add_and_set_patience)
    monkeypatch.setattr(supervisor, "partial", lambda work, *parts: partial(work, *parts[:-1], silence_seconds=2))
    run, results = check(slow="is_slow", stuck="hangs", later="passes")
    assert (run.code, statuses(results)) == (1, "passed passed passed failed passed")
    assert "It hung" in results["stuck"]["message"] and "in hangs" in results["stuck"]["output"]


@pytest.mark.slow
def test_a_death_keeps_its_last_words_and_ctrl_c_what_is_known(check):
    run, results = check(dies="aborts", next="passes", stopped="presses_ctrl_c", never="passes")
    assert (run.code, statuses(results)) == (130, "passed passed failed passed skipped skipped")
    assert "SIGKILL" in results["dies"]["message"] and results["dies"]["output"] == "the driver's last words"


def test_a_device_that_dies_after_a_failure_is_not_held_against_the_next_check(check):
    _, results = check(first="ruins_the_device", next="passes")
    assert statuses(results) == "passed passed failed passed" and "illegal address" in results["first"]["message"]


def test_without_a_device_the_versions_are_still_reported(check):
    run, results = check(device="cannot_open", other="passes")
    assert (run.code, statuses(results)) == (1, "passed failed skipped")
    assert "device: No card. Plug one in." in run.output and "torch" in run.summary["versions"]


def test_a_choice_of_checks_and_a_setting_that_plays_no_part(check):
    run, results = check("check.only=amp", "sparse=width", **{"amp.O1": "passes", "ample": "aborts"})
    assert (run.code, list(results)) == (0, ["versions", "device", "amp.O1"])
    assert "does not use sparse" in run.output


def test_running_out_of_time_is_no_success(check, monkeypatch):
    monkeypatch.setattr(supervisor, "TOTAL_SECONDS", -1)
    run, results = check()
    assert (run.code, statuses(results)) == (1, "skipped skipped")
    assert run.summary["status"] == "failed" and "The time ran out" in run.output
    assert "check.only" in results["device"]["message"]


def test_an_unknown_check_is_refused(run_cli):
    run = run_cli("mode=check", "check.only=[amp,sped]")
    assert run.code == 1 and "Did you mean speed?" in run.output
