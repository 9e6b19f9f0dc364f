"""The runs that each release stored still resume, score and report (scripts/make_released_fixtures.py)."""

import json
import runpy
import shutil
import sys

import pytest

from tests.released.checks import CPU, HALF_TOLERANCE, RUNS, TOLERANCE, assert_course, assert_scores, completed, each
from tests.released.kit import FORMATS, arguments, checkpoint_of, course_of, table

QUICK = {
    1: ("width", "unsplit", "own_classes"),
    2: ("defaults", "width", "resolution", "rigl", "channels", "O2", "over_built_in", "only_kinds", "unsplit", "table"),
}


@pytest.fixture
def folder(stored, name, tmp_path):
    return shutil.copytree(stored / "runs" / name, tmp_path / name)


def assert_resumes(run_cli, path, version, name):
    record = RUNS[version][name]
    run = completed(run_cli(*arguments(record["to_resume"]), f"resume={path}"))
    if name == "freeze":  # its release counted the backward pass of frozen layers too
        counted, recorded = (it["counts"]["train_flops"] for it in (course_of(run.folder), record["course"]))
        assert counted[0] == recorded[0] and counted[-1] < recorded[-1]
        record = record | {
            "course": record["course"] | {"counts": record["course"]["counts"] | {"train_flops": counted}}
        }
    assert_course(run.folder, record["course"], HALF_TOLERANCE if name == "O2" else TOLERANCE)
    return run


@each(RUNS, quick=QUICK)
def test_a_stopped_run_ends_as_the_unbroken_one_did(run_cli, folder, version, name):
    before = checkpoint_of(folder)
    assert (before["format_version"], before["step"]) == (version, RUNS[version][name]["stopped_at"])
    assert_resumes(run_cli, folder, version, name)


@each(dict.fromkeys(FORMATS, ("width", "depth", "default_compound", "only_kinds")), quick={})
def test_a_default_schedule_outlives_being_saved_again(run_cli, folder, version, name):
    assert_resumes(run_cli, folder, version, name)
    assert_resumes(run_cli, folder / "stage_0.pth.tar", version, name)
    assert_resumes(run_cli, folder / "stage_1.pth.tar", version, name)


@each({2: ["early_stopping"]}, quick={2: ["early_stopping"]})
def test_the_best_epoch_stays_the_one_before_the_stop(run_cli, folder, version, name):
    best = checkpoint_of(folder, "model_best.pth.tar")["step"]
    assert best < checkpoint_of(folder)["step"]
    run = assert_resumes(run_cli, folder, version, name)
    assert (run.summary["best_epoch"], run.summary["stopped_early"]) == (RUNS[version][name]["best_epoch"], True)
    assert checkpoint_of(folder, "model_best.pth.tar")["step"] == best
    score = completed(run_cli("mode=eval", f"weights={folder}", *CPU)).summary["val_loss"]
    assert score == pytest.approx(min(RUNS[version][name]["course"]["figures"]["val_loss"]), rel=TOLERANCE)


@each(RUNS, quick={1: ("split", "lottery"), 2: ("split", "table", "channels", "over_built_in")})
def test_a_checkpoint_scores_the_same(run_cli, stored, version, name):
    assert_scores(run_cli, stored / "runs" / name / "checkpoint.pth.tar", RUNS[version][name])


@each({1: ["unsplit", "only_kinds"], 2: ["unsplit", "only_kinds", "table"]}, quick={2: ["unsplit"]})
def test_a_new_run_from_its_weights_holds_the_same_photos_out(run_cli, stored, version, name):
    record, weights = RUNS[version][name], stored / "runs" / name / "checkpoint.pth.tar"
    wider = ("sparse=width", "epochs=2") if name == "only_kinds" else ("epochs=1",)  # it was stopped while small
    run = completed(run_cli(*arguments(record["to_score"]), f"weights={weights}", "seed=11", *wider, *CPU))
    assert run.summary["val_samples"] == record["score"]["val_samples"]
    assert "val_trained_on" not in run.summary
    assert run.checkpoint()["classes"] == record["course"]["classes"]


@pytest.mark.slow
@pytest.mark.parametrize("version", FORMATS)
def test_the_report_reads_every_stored_run(stored, tmp_path, monkeypatch):
    folders = [stored / "runs", stored / "sweeps"]
    monkeypatch.setattr(sys, "argv", ["report", *map(str, folders), "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("runner.report", run_name="__main__")
    summaries = [json.loads(path.read_text()) for folder in folders for path in folder.rglob("summary.json")]
    assert {summary["status"] for summary in summaries} == {"completed", "interrupted"}
    assert sorted((row["status"], int(row["steps"])) for row in table(tmp_path / "results.csv")) == sorted(
        (summary["status"], summary["steps"]) for summary in summaries
    )
