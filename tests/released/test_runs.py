"""What release 0.1.0 wrote still resumes, scores, exports and reports, and its commands give the same losses."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

from runner.cli import report
from tests.released.kit import PROJECT, columns_of, course_of, names_in, recorded, table
from tests.support import assert_same_tensors

RUNS = recorded("runs")
STOPPED = [name for name, run in RUNS.items() if run["stopped_at"]]
# A new run may get a better default schedule. A stored one keeps the schedule that it began with.
ON_DEFAULT_SCHEDULE = ("width", "depth")
# Room for another processor's rounding.
TOLERANCE, HALF_TOLERANCE = 2e-4, 3e-3


def project_of(name):
    return ("--config-dir", PROJECT) if RUNS[name]["own_classes"] else ()


def assert_course(folder, expected, tolerance=TOLERANCE):
    course = course_of(folder)
    assert course["counts"] == expected["counts"]
    for name, figures in expected["figures"].items():
        assert course["figures"][name] == pytest.approx(figures, rel=tolerance), name


def assert_like_release(run, name):
    assert run.code == 0, run.output
    expected = RUNS[name]
    assert_course(run.folder, expected["course"], HALF_TOLERANCE if name == "O2" else TOLERANCE)
    assert columns_of(run.folder / "metrics.csv")[: len(expected["columns"])] == expected["columns"]
    for place, names in names_in(run.folder).items():
        assert set(expected["names"][place]) <= set(names), place


def assert_scores(run_cli, weights, name):
    named = (*project_of(name), "model=perceptron", "dataset=bright_rows") if project_of(name) else ()
    run = run_cli(*named, "mode=eval", f"weights={weights}", "device=cpu", "amp=O0")
    assert run.code == 0, run.output
    expected = RUNS[name]["score"]
    assert {key: run.summary[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def export(run_cli, stored, name, formats):
    weights = stored / "runs" / name / "checkpoint.pth.tar"
    run = run_cli("mode=export", f"weights={weights}", f"export.formats={formats}")
    assert run.code == 0, run.output
    return run.folder


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_as_the_unbroken_one_did(run_cli, stored, name):
    folder = stored / "runs" / name
    before = torch.load(folder / "checkpoint.pth.tar", weights_only=True)
    assert (before["format_version"], before["step"]) == (1, RUNS[name]["stopped_at"])
    assert_like_release(run_cli(*project_of(name), f"resume={folder}"), name)


@pytest.mark.parametrize("name", ON_DEFAULT_SCHEDULE)
def test_a_stored_schedule_outlives_being_saved_again(run_cli, stored, name):
    folder = stored / "runs" / name
    assert_like_release(run_cli(f"resume={folder / 'stage_0.pth.tar'}"), name)
    assert_like_release(run_cli(f"resume={folder / 'stage_1.pth.tar'}"), name)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ON_DEFAULT_SCHEDULE])
def test_a_new_run_gives_the_same_losses_under_the_same_names(run_cli, name):
    assert_like_release(run_cli(*project_of(name), *RUNS[name]["arguments"].split()), name)


@pytest.mark.parametrize("name", STOPPED)
def test_a_checkpoint_scores_the_same(run_cli, stored, name):
    assert_scores(run_cli, stored / "runs" / name / "checkpoint.pth.tar", name)


@pytest.mark.parametrize(
    "file", ["prune/model.safetensors", "prune/model.compact.safetensors", "width/model.safetensors"]
)
def test_an_export_scores_the_same(run_cli, stored, file):
    assert_scores(run_cli, stored / "exports" / file, file.partition("/")[0])


@pytest.mark.parametrize("name", [name for name in STOPPED if not RUNS[name]["own_classes"]])
def test_a_checkpoint_exports_its_weights(run_cli, stored, name):
    exported = safetensors.torch.load_file(export(run_cli, stored, name, "[safetensors]") / "model.safetensors")
    checkpoint = torch.load(stored / "runs" / name / "checkpoint.pth.tar", weights_only=True)
    assert_same_tensors(exported, checkpoint["state_dict"])


def test_compact_and_onnx_files_suit_their_old_readers(run_cli, stored):
    folders = export(run_cli, stored, "prune", "[compact,onnx]"), stored / "exports" / "prune"
    assert_same_tensors(*(safetensors.torch.load_file(folder / "model.compact.safetensors") for folder in folders))
    images = np.random.default_rng(0).standard_normal((3, 3, 8, 8), dtype=np.float32)
    new, old = (onnxruntime.InferenceSession(folder / "model.onnx") for folder in folders)
    np.testing.assert_allclose(*(model.run(["logits"], {"images": images})[0] for model in (new, old)), atol=1e-5)
    assert old.get_modelmeta().custom_metadata_map.items() <= new.get_modelmeta().custom_metadata_map.items()


def test_the_report_reads_every_stored_run(stored, tmp_path):
    assert report.main([str(stored / "runs"), str(stored / "sweep"), "--out", str(tmp_path / "report")]) == 0
    summaries = [json.loads(path.read_text()) for path in stored.rglob("summary.json")]
    assert len(summaries) == len(STOPPED) + 2
    rows = table(tmp_path / "report" / "results.csv")
    assert sorted((row["status"], int(row["steps"])) for row in rows) == sorted(
        (summary["status"], summary["steps"]) for summary in summaries
    )


def test_a_stopped_sweep_continues(run_cli, stored):
    folder, expected = stored / "sweep", recorded("sweep")
    assert [row["status"] for row in table(folder / "results.csv")] == ["completed", "interrupted"]
    complete, stopped = sorted(folder.glob("0*"))
    checkpoint, first_epoch = (complete / "checkpoint.pth.tar").read_bytes(), table(stopped / "metrics.csv")[0]

    run = run_cli(f"resume={folder}")
    assert run.code == 0, run.output
    assert (complete / "checkpoint.pth.tar").read_bytes() == checkpoint
    assert table(stopped / "metrics.csv")[0]["train_seconds"] == first_epoch["train_seconds"]  # not begun again
    rows = table(folder / "results.csv")
    assert {row["folder"]: row["status"] for row in rows} == dict.fromkeys(expected["jobs"], "completed")
    assert set(expected["columns"]) <= set(rows[0])
    for job, course in expected["jobs"].items():
        assert_course(folder / job, course)
