import pytest

from tests.hardware.runs import completed, interrupted, stopping_at
from tests.seams.kit import PROJECT, SUMS, column
from tests.support import TINY, assert_same_tensors

GROWING = ("sparse=compound", "sparse.epochs_each_stage=[1,1,-1]")


def test_parameters_take_the_settings_of_the_first_pattern_that_they_match(run_cli):
    groups = "[{match:head.bias,lr:0.5},{match:head,lr_scale:0},{match:'blocks.3.*',lr_scale:3,weight_decay:0.25}]"
    run = completed(run_cli(*TINY, *GROWING, f"optimizer.param_groups={groups}", "optimizer.decay_norms=false"))
    saved = run.checkpoint()["optimizer"]["param_groups"]
    found = {name: (group["initial_lr"], group["weight_decay"]) for group in saved for name in group["params"]}
    assert found["head.bias"] == (0.5, 5e-4) and found["head.weight"] == (0, 5e-4)
    assert found["blocks.3.conv1.weight"] == pytest.approx((0.3, 0.25))
    assert found["blocks.3.bn1.weight"] == pytest.approx((0.3, 0))
    assert found["blocks.2.conv1.weight"] == (0.1, 5e-4)
    first, last = (run.checkpoint(f"stage_{stage}.pth.tar")["state_dict"] for stage in (0, 2))
    assert last["head.weight"][:, :4].equal(first["head.weight"]) and not last["head.bias"].equal(first["head.bias"])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{match:haed,lr:1}]", "matches no parameter. Did you mean head?"),
        ("[{lr:1}]", "needs a name to match"),
        ("[{match:head,rate:1}]", "no setting optimizer.param_groups.0.rate"),
        ("[{match:head,lr:-1}]", "optimizer.param_groups.0.lr=-1 is not valid"),
        ("[head]", "must be a section of settings"),
    ],
)
def test_a_wrong_group_is_refused(run_cli, groups, message):
    run = run_cli(*TINY, f"optimizer.param_groups={groups}")
    assert run.code == 1 and message in run.output, run.output


@pytest.mark.slow
def test_state_kept_in_groups_lasts_through_growth_and_resume(run_cli):
    slowing = (*PROJECT, *TINY, *GROWING, "optimizer=slowing", "optimizer.param_groups=[{match:blocks.3,lr_scale:2}]")
    whole = completed(run_cli(*slowing))
    with stopping_at(6):
        broken = interrupted(run_cli(*slowing), 6)
    completed(run_cli(f"resume={broken.folder}"))
    assert_same_tensors(broken.checkpoint()["state_dict"], whole.checkpoint()["state_dict"])
    groups = broken.checkpoint()["optimizer"]["param_groups"]
    assert [(group["step"], group["brake"]) for group in groups] == [(12, 0.5**12), (4, 0.5**4)]


def test_a_lottery_round_starts_that_state_again(run_cli):
    run = completed(run_cli(*PROJECT, *TINY, "optimizer=slowing", "sparse=lottery", "sparse.rounds=1", "epochs=1"))
    assert run.checkpoint()["optimizer"]["param_groups"][0]["step"] == 4


@pytest.mark.parametrize(
    ("precision", "skipped"),
    [
        (("amp.loss_scale=128", "clip_grad_norm=0.1"), [0, 0, 0]),
        # The largest gradient, 6 * 3 / 14, fits float16 once the scale has halved.
        (("amp=O2", "amp.dtype=float16"), [1, 0, 0]),
    ],
)
def test_a_hook_sees_unscaled_gradients_and_knows_of_a_skipped_step(run_cli, precision, skipped):
    run = completed(run_cli(*SUMS, "sparse=watch", "optimizer.lr=0", "batch_size=14", "epochs=3", *precision))
    assert column(run, "was_skipped") == skipped
    assert column(run, "gradient_sum")[-1] == pytest.approx(-2 * 26 / 14, rel=1e-2)  # the digits sum to 26
