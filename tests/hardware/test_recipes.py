"""The recipes that show an amp level, each for a few steps."""

import pytest

from tests.hardware.runs import completed

BRIEF = ("epochs=1", "limit_train_batches=2", "limit_val_batches=1", "workers=0", "device=cpu")


@pytest.mark.parametrize(
    ("recipe", "first_params"), [("toy_width", 1256), pytest.param("toy_depth", 4640, marks=pytest.mark.slow)]
)
def test_a_toy_recipe_grows_to_msmodelslims_model(run_cli, recipe, first_params):
    # A quarter of the width: 3*8 + 4*(2*8*16 + 2*16) + 8*10. One block of four: 3*32 + (2*32*64 + 2*64) + 32*10.
    run = completed(run_cli(f"recipe={recipe}", "dataset.image_size=4", "workers=0", "device=cpu"))
    assert [(int(row["stage"]), int(row["step"])) for row in run.metrics] == [
        (stage, 10 * epoch) for epoch, stage in enumerate([0, 0, 1, 1, 1, 2], start=1)
    ]
    assert (run.summary["amp"], run.summary["stages"][0]["params"], run.summary["params"]) == (
        "O2",
        first_params,
        17312,
    )


def test_the_mnist_recipe_keeps_everything_in_float16(run_cli):
    run = completed(run_cli("recipe=mnist_mlp_O3", "dataset=sample", *BRIEF))
    assert (run.summary["amp"], run.summary["amp_dtype"], run.summary["params"]) == ("O3", "float16", 79_710)
    weights = run.checkpoint()["state_dict"]
    assert all(weights[name].equal(weights[name].half().float()) for name in ("hidden.weight", "norm.running_var"))


@pytest.mark.slow
def test_the_swishnet_recipe_trains_with_adam_at_o2(run_cli):
    run = completed(run_cli("recipe=cifar10_swishnet_O2", "dataset=synthetic", "dataset.image_size=8", *BRIEF))
    assert (run.summary["amp"], float(run.metrics[0]["lr"]), run.metrics[0]["batch_size"]) == ("O2", 0.001, "32")
    assert "exp_avg_sq" in run.checkpoint()["optimizer"]["state"]["head.weight"]
