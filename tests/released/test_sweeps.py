"""A stopped sweep continues, and its jobs that had not begun get the defaults and recipes of its own release."""

import json
import shutil

import pytest
import torch

from tests.released.checks import assert_course, completed, each
from tests.released.kit import FORMATS, GONE, GONE_PROJECT, PROJECT, recorded, table

SWEEPS = {version: recorded("sweeps", version) for version in FORMATS}


@pytest.fixture
def folder(stored, name, tmp_path):
    """A sweep cannot be told that its data has moved, so its files are given the paths of this machine."""

    def here(text):
        return text.replace(GONE, stored.as_posix()).replace(GONE_PROJECT, PROJECT.as_posix())

    folder = shutil.copytree(stored / "sweeps" / name, tmp_path / name)
    for path in (folder / "sweep.json", *folder.glob("0*/.hydra/*.yaml")):
        path.write_text(here(path.read_text()))
    for path in folder.glob("0*/*.pth.tar"):
        checkpoint = torch.load(path, weights_only=True)
        torch.save(checkpoint | {"config": json.loads(here(json.dumps(checkpoint["config"])))}, path)
    return folder


@each(SWEEPS, quick={1: ["photos"], 2: ["photos"]})
def test_a_stopped_sweep_ends_as_the_unbroken_one_did(run_cli, folder, version, name):
    jobs = SWEEPS[version][name]["jobs"]
    assert len(list(folder.glob("0*"))) < len(jobs)
    completed(run_cli(f"resume={folder}"))
    assert {row["folder"]: row["status"] for row in table(folder / "results.csv")} == dict.fromkeys(jobs, "completed")
    for job, course in jobs.items():
        assert_course(folder / job, course)


@each(dict.fromkeys(FORMATS, ("seeds",)), quick={})
def test_its_work_is_not_done_again(run_cli, folder):
    assert [row["status"] for row in table(folder / "results.csv")] == ["completed", "interrupted"]
    complete, stopped = sorted(folder.glob("0*"))
    checkpoint, first_epoch = (complete / "checkpoint.pth.tar").read_bytes(), table(stopped / "metrics.csv")[0]
    completed(run_cli(f"resume={folder}"))
    assert (complete / "checkpoint.pth.tar").read_bytes() == checkpoint
    assert table(stopped / "metrics.csv")[0]["train_seconds"] == first_epoch["train_seconds"]
