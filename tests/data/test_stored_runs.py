"""Stored runs keep their classes, their split and their pixels."""

import json
import tarfile

import pytest

from tests.data.stored_runs import ARCHIVE, CASES, outcome
from tests.hardware.runs import completed

QUICK = {("letters", "resume"), ("phones", "eval"), ("pages", "predict")}
STEPS = [
    pytest.param(case, step, marks=[] if (case, step) in QUICK else [pytest.mark.slow])
    for case in CASES
    for step in ("eval", "predict", "resume")
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


@pytest.mark.parametrize(("case", "step"), STEPS)
def test_a_run_of_format_2_gives_what_its_release_did(run_cli, request, folder, case, step):
    if case == "guessed":
        request.getfixturevalue("datasets")
    found = outcome(lambda arguments, out: completed(run_cli(*arguments, folder=out)), case, folder, step)
    assert found == pytest.approx(json.loads((folder / "expected.json").read_text())[case][step], rel=1e-4)


def test_a_new_run_from_its_weights_on_other_images_reads_them_all(run_cli, folder):
    weights = f"weights={folder / 'runs/chalk/checkpoint.pth.tar'}"
    run = completed(run_cli(weights, f"dataset.root={folder / 'phones'}", "epochs=1", "workers=0"))
    assert run.summary["val_samples"] == 8
