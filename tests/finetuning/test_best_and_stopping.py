"""The best checkpoint by `objective`, and early stopping. The scores are scripted, so the right epoch is plain."""

import pytest

from runner.training.loop import Trainer
from tests.hardware.runs import SHORT, STRATEGIES, completed, interrupted, stopping_at

# By epoch, from 1.
ACCURACY = [10, 60, 50, 40, 30, 20, 70, 20, 20, 20]
LOSS = [float("nan"), 8, 9, 5, 5, 6, 7, 4, 6, 6]


@pytest.fixture(autouse=True)
def _scripted(monkeypatch):
    evaluate = Trainer._evaluate

    def scripted(self, *arguments, **more):
        scores, at = evaluate(self, *arguments, **more), min(self.progress.epoch, 9)
        scores.figures.update(acc1=-ACCURACY[at] if more else ACCURACY[at], loss=LOSS[at])
        return scores

    monkeypatch.setattr(Trainer, "_evaluate", scripted)


def best_epoch(run):
    assert run.summary["best_epoch"] == run.checkpoint("model_best.pth.tar")["epoch"]
    return run.summary["best_epoch"]


@pytest.mark.parametrize(
    ("objective", "epoch", "score"),
    [
        ("val_acc1", 2, 60),
        ("val_loss", 4, 40),
        ("ema_val_acc1", 1, -10),
        pytest.param("test_loss", 4, 40, marks=pytest.mark.slow),
        pytest.param("best_acc1", 2, 60, marks=pytest.mark.slow),
        pytest.param("train_flops", 2, 60, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_after(2)
def test_the_objective_chooses_the_best_checkpoint(run_cli, objective, epoch, score):
    run = completed(run_cli(*SHORT, "epochs=6", "ema.decay=0.9", f"objective={objective}"))
    assert (best_epoch(run), run.summary["best_acc1"], run.summary["stopped_early"]) == (epoch, score, False)


def test_a_tie_goes_to_the_lower_loss(run_cli, monkeypatch):
    monkeypatch.setitem(globals(), "ACCURACY", [10, 60, 60, 60, 60, 60])
    assert best_epoch(completed(run_cli(*SHORT, "epochs=6"))) == 4


@pytest.mark.slow
def test_another_objective_on_resume_must_beat_the_file_that_is_there(run_cli):
    run = completed(run_cli(*SHORT, "epochs=4", "objective=val_loss"))
    assert best_epoch(completed(run_cli(f"resume={run.folder}", "epochs=6", "objective=val_acc1"))) == 4
    assert best_epoch(completed(run_cli(f"resume={run.folder}", "epochs=8"))) == 7


def test_a_run_stops_when_its_patience_is_spent_and_goes_on_with_more(run_cli):
    settings = (*SHORT, "epochs=10", "early_stopping.patience=2", "dataset.val_fraction=0.1")
    with stopping_at(7):  # one epoch's patience is spent, and must be remembered
        folder = interrupted(run_cli(*settings), 7).folder
    run = completed(run_cli(f"resume={folder}"))
    assert (run.summary["epochs"], best_epoch(run), run.summary["stopped_early"]) == (4, 2, True)
    assert run.summary["test_acc1"] is not None and run.checkpoint("stage_0.pth.tar")["epoch"] == 4
    assert "Stopped early" in run.output

    for more in ((), ("epochs=20",)):
        again = run_cli(f"resume={folder}", *more)
        assert again.code == 0 and "raise early_stopping.patience." in again.output and len(again.metrics) == 4

    longer = completed(run_cli(f"resume={folder}", "early_stopping.patience=5"))
    assert (longer.summary["epochs"], best_epoch(longer), longer.summary["stopped_early"]) == (10, 7, False)
    assert longer.summary["test_acc1"] is not None and longer.checkpoint("stage_0.pth.tar")["epoch"] == 10


@pytest.mark.slow
def test_patience_that_ends_with_the_budget_is_named_and_a_new_objective_renews_it(run_cli):
    folder = completed(run_cli(*SHORT, "epochs=4", "early_stopping.patience=2")).folder
    again = run_cli(f"resume={folder}", "epochs=10")
    assert "patience and give it more epochs" in again.output and not again.summary["stopped_early"]
    by_loss = completed(run_cli(f"resume={folder}", "epochs=10", "objective=val_loss"))
    assert (by_loss.summary["epochs"], best_epoch(by_loss)) == (7, 5)


@pytest.mark.parametrize(
    "settings",
    [
        ("sparse=width", "sparse.epochs_each_stage=[2,2,-1]"),
        ("sparse=prune", "sparse.sparsity=0.5", "sparse.start_epoch=0", "sparse.end_epoch=5"),
        ("sparse=channels", "sparse.start_epoch=4"),
    ],
    ids=lambda it: it[0],
)
@pytest.mark.slow_after(1)
def test_it_waits_for_the_size_and_sparsity_asked_for(run_cli, settings):
    run = completed(run_cli(*SHORT, "epochs=10", "early_stopping.patience=1", *settings))
    assert (run.summary["epochs"], best_epoch(run)) == (6, 5)


@pytest.mark.slow
def test_a_lottery_ends_only_its_last_round_early(run_cli):
    run = completed(run_cli(*SHORT, *STRATEGIES["lottery"], "epochs=3", "early_stopping.patience=1"))
    stages = run.summary["stages"]
    last = max(index for index, stage in enumerate(stages) if not stage["is_control"])
    assert [stage["epochs"] for stage in stages] == [2 if index == last else 3 for index in range(len(stages))]
    assert run.summary["sparsity"] == stages[last]["sparsity"] > 0.4
