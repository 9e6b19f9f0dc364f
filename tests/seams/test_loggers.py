import json

from tests.hardware.runs import completed, interrupted, stopping_at
from tests.seams.kit import PROJECT
from tests.support import TINY


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_logger_gets_the_config_the_figures_and_the_pictures_across_a_resume(run_cli, tmp_path):
    diary = tmp_path / "diary"
    with stopping_at(5):
        run = interrupted(
            run_cli(*PROJECT, *TINY, "epochs=2", "log_every=3", "logger=diary", f"logger.path={diary}"), 5
        )
    completed(run_cli(f"resume={run.folder}", pictures=True))
    noted = entries(diary)
    assert [tuple(entry[:2]) for entry in noted] == [
        *[("start", 0), ("loss", 3), ("loss", 4), ("row", 4), ("loss", 5), ("finish", "interrupted")],
        *[("start", 5), ("loss", 6), ("loss", 8), ("row", 8), ("picture", "confusion.png")],
        *[("picture", "curves.png"), ("finish", "completed")],
    ]
    assert (run.folder / "mistakes.png").exists()  # and it stays on this machine
    assert noted[0][2] == 2 and noted[-2][2] is True
    rows = [
        {key: "" if value is None else str(value) for key, value in it[2].items()} for it in noted if it[0] == "row"
    ]
    assert rows == run.metrics


def test_a_logger_that_fails_does_not_end_the_run(run_cli, tmp_path):
    run = completed(run_cli(*PROJECT, *TINY, "logger=diary", f"logger.path={tmp_path / 'diary'}", "logger.fails_at=8"))
    assert run.output.count("the server is away") == 1 and len(run.metrics) == 3
    assert entries(tmp_path / "diary")[-1][:2] == ["row", 4]
