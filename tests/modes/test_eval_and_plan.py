import pytest
import torch

from tests.support import TINY, assert_same_tensors


@pytest.mark.slow
@pytest.mark.parametrize("sparse", ["width", "depth", "compound"])
def test_any_stage_scores_what_was_logged_with_no_other_argument(run_cli, sparse):
    run = run_cli(*TINY, f"sparse={sparse}", "dataset.image_size=24", "sparse.epochs_each_stage=[1,1,1]")
    assert len(run.metrics) == 3
    for index, row in enumerate(run.metrics):
        scored = run_cli("mode=eval", f"weights={run.folder / f'stage_{index}.pth.tar'}", "amp=O0").summary
        assert (scored["val_acc1"], scored["params"]) == (float(row["val_acc1"]), int(row["params"]))
        assert scored["val_loss"] == pytest.approx(float(row["val_loss"]), rel=1e-5)


@pytest.mark.slow
def test_bare_state_dict_scores_with_the_model_named(run_cli, tmp_path):
    run = run_cli(*TINY, "epochs=1")
    weights = {f"module.{name}": tensor for name, tensor in run.checkpoint()["state_dict"].items()}
    torch.save(weights, tmp_path / "bare.pth")
    scored = run_cli(*TINY, "mode=eval", f"weights={tmp_path / 'bare.pth'}")
    assert scored.summary["val_loss"] == pytest.approx(run.summary["val_loss"], rel=1e-5)


def test_training_starts_from_weights_and_their_model(run_cli):
    first = run_cli(*TINY, "epochs=1")
    run = run_cli(f"weights={first.folder}", "epochs=1", "optimizer.lr=0", "amp=O0")
    names = ["head.weight", "stem.0.weight"]
    assert_same_tensors(*({name: each.checkpoint()["state_dict"][name] for name in names} for each in (first, run)))


@pytest.mark.slow
def test_training_cannot_start_from_a_small_stage(run_cli):
    first = run_cli(*TINY, "sparse=width")
    assert "resume=" in run_cli(f"weights={first.folder / 'stage_0.pth.tar'}").output


def test_plan_needs_no_data_and_trains_nothing(run_cli):
    schedule = ("sparse=width", "sparse.epochs_each_stage=[2,3,-1]", "epochs=10")
    run = run_cli("mode=plan", "model=lenet300", "dataset=mnist", "dataset.root=/no/such/folder", *schedule)
    plan = run.summary["plan"]
    assert [(stage["epochs"], stage["params"]) for stage in plan] == [(2, 61_035), (3, 125_810), (5, 266_610)]
    assert plan[0]["train_flops"] == 6 * (784 * 75 + 75 * 25 + 25 * 10) * 60_000 * 2
    assert run.summary["dense_plan"]["train_flops"] == 6 * 266_200 * 60_000 * 10
    assert "of the dense run's time" in run.output
    assert not list(run.folder.glob("*.tar"))
