"""What the tests of stored work share."""

import pytest

from tests.released.kit import FORMATS, arguments, course_of, recorded, score_of

RUNS = {version: recorded("runs", version) for version in FORMATS}
CPU = ("device=cpu", "amp=O0", "workers=0")
# Room for another processor's rounding.
TOLERANCE, HALF_TOLERANCE = 2e-4, 3e-3


def each(names, quick):
    """Parametrises a test by `version` and `name`. Both arguments give names by format; the others are slow."""
    cases = [
        pytest.param(version, name, marks=() if name in quick.get(version, ()) else pytest.mark.slow)
        for version in names
        for name in names[version]
    ]
    return pytest.mark.parametrize(("version", "name"), cases)


def completed(run):
    assert run.code == 0, run.output
    return run


def assert_course(folder, expected, tolerance=TOLERANCE):
    course = course_of(folder)
    assert (course["classes"], course["counts"]) == (expected["classes"], expected["counts"])
    for name, figures in expected["figures"].items():
        assert course["figures"][name] == pytest.approx(figures, rel=tolerance), name


def assert_scores(run_cli, weights, record):
    run = completed(run_cli(*arguments(record["to_score"]), "mode=eval", f"weights={weights}", *CPU))
    assert score_of(run.folder) == pytest.approx(record["score"], rel=1e-5)
    assert "val_trained_on" not in run.summary
