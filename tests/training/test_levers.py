"""The plateau schedule, a rate that follows compute, growth in image size, re-warming and Muon, through the runner."""

import math

import pytest
import torch

from runner.data.catalog import open_data
from runner.data.options import AugmentOptions, DatasetOptions
from runner.data.source import Feed
from runner.optim.options import DecayOptions, PlateauOptions
from runner.optim.schedule import Schedule, built_in_curve
from runner.sparse.stages import Stage
from runner.training.timeline import lay_out, lr_shares
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.seams.kit import column
from tests.support import TINY, assert_same_tensors

ANY_MODEL = tuple(override for override in TINY if not override.startswith("model."))
LARGER = (*TINY, "dataset.image_size=32", "model.blocks=2", "dataset.train_samples=32")


def schedule(options):
    return Schedule(options, built_in_curve(options))


def test_wsd_warms_up_holds_and_falls():
    wsd = schedule(PlateauOptions(warmup_epochs=2, warmup_start=0, decay_share=0.25, final_factor=0.2))
    assert [wsd.factor(done, 10) for done in (1, 2, 5, 8, 9, 10)] == pytest.approx([0.5, 1, 1, 1, 0.6, 0.2])


def test_a_rate_that_follows_compute_saves_itself_for_the_dear_stage():
    # Six epochs at a quarter of the cost, then three: the small stage is 2/3 of the steps and 1/3 of the work.
    stages = [Stage("small", 60, 1, architecture={"absent": {}}), Stage("full", 30, 1)]
    spans = lay_out(stages, lambda _: 10, lambda stage: 1 if stage.architecture else 4)
    by_epochs, by_compute = (schedule(DecayOptions(kind="linear", follows=it)) for it in ("epochs", "compute"))
    assert [spans[1].lr_factor(by_epochs, 0), spans[1].lr_factor(by_compute, 0)] == pytest.approx([1 / 3, 2 / 3])
    assert spans[1].lr_factor(by_compute, 15) == pytest.approx(1 / 3)
    assert lr_shares(by_epochs, spans) == pytest.approx([8 / 9, 1 / 9])
    assert lr_shares(by_compute, spans) == pytest.approx([5 / 6, 1 / 6])
    warming = schedule(DecayOptions(kind="linear", follows="compute", warmup_epochs=2, warmup_start=0))
    assert [spans[0].lr_factor(warming, step) for step in (10, 20, 60)] == pytest.approx([0.5, 1, 1 - 4 / 16])


@pytest.mark.slow
def test_a_full_model_that_would_get_almost_no_rate_is_warned_of_before_step_1(run_cli):
    late = (*TINY, "sparse=width", "epochs=5", "sparse.epochs_each_stage=[4,1]")
    share = (0.2 - math.sin(0.8 * math.pi) / math.pi) / 2 / 0.5  # the last fifth of a half cosine
    warning = f"The full-size model gets {100 * share:.1f}% of the run's summed learning rate"
    with stopping_at(1):
        assert warning in interrupted(run_cli(*late), 1).output
    assert warning in run_cli(*late, "mode=plan").output
    assert "summed learning rate" not in run_cli(*late, "scheduler=wsd", "scheduler.decay_share=0.2").output


@pytest.mark.parametrize(("kind", "follows_compute"), [((), True), (("sparse.epochs_each_stage=[2,-1]",), False)])
@pytest.mark.slow_after(1)
def test_only_a_schedule_that_is_ours_follows_compute_unasked(run_cli, kind, follows_compute):
    run = completed(run_cli(*TINY, "sparse=depth", "epochs=5", "scheduler=linear", *kind))
    flops = column(run, "train_flops") if follows_compute else [1] * 5
    assert column(run, "stage") == [0, 0, 1, 1, 1]
    assert column(run, "lr")[1] == pytest.approx(0.1 * (1 - 1.75 * flops[0] / sum(flops)))


@pytest.mark.parametrize("shrink", ["resize", "crop"])
@pytest.mark.slow_after(1)
def test_the_whole_model_trains_on_smaller_images_first_and_resumes_exactly(run_cli, shrink):
    growing = (*LARGER, "sparse=resolution", f"sparse.shrink={shrink}", "sparse.image_sizes=[16,32]")
    growing += ("dataset.augment.crop=padded", "dataset.augment.erasing=0.5", "dataset.augment.ramp_epochs=2")
    whole = completed(run_cli(*growing))
    assert column(whole, "image_size") == [16, 32, 32] and len(set(column(whole, "params"))) == 1
    small, full, _ = column(whole, "train_flops")
    head = 32 * 3 * 2 * 16 * 10
    assert small - head == (full - head) / 4
    with stopping_at(1):
        broken = interrupted(run_cli(*growing), 1)
    completed(run_cli(f"resume={broken.folder}"))
    assert_same_tensors(broken.checkpoint()["state_dict"], whole.checkpoint()["state_dict"])
    scored = completed(run_cli("mode=eval", "device=cpu", "amp=O0", f"weights={whole.folder / 'stage_0.pth.tar'}"))
    assert scored.summary["val_loss"] == pytest.approx(column(whole, "val_loss")[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*TINY,), "too small to start smaller"),
        ((*ANY_MODEL, "model=lenet300", "dataset.image_size=32"), "takes no smaller images"),
        ((*TINY, "sparse.shrink=crop", "sparse.image_sizes=[12,8]"), "cannot cut more than"),
    ],
)
def test_image_sizes_that_cannot_grow_are_refused(run_cli, arguments, message):
    run = run_cli("sparse=resolution", *arguments)
    assert run.code == 1 and message in run.output, run.output


def first_batch(epoch=0, train_size=None, augment=None, **feed):
    options = DatasetOptions("synthetic", image_size=12, train_size=train_size, augment=augment or AugmentOptions())
    return next(
        open_data(options, seed=0, workers=0).train_batches(Feed(4, torch.device("cpu"), **feed), epoch, 0, 1)
    ).inputs


def test_a_window_is_a_part_of_the_whole_image_and_moves():
    def places(epoch):
        whole, window = first_batch(epoch), first_batch(epoch, window=8)
        return [(y, x) for y in range(5) for x in range(5) if torch.equal(whole[:, :, y : y + 8, x : x + 8], window)]

    found = [places(epoch) for epoch in range(4)]
    assert all(len(each) == 1 for each in found) and len({each[0] for each in found}) > 1


def test_a_stages_size_is_not_scaled_again_by_the_training_crop():
    assert first_batch(train_size=10, image_size=6).shape[2:] == (6, 6)


def test_augmentation_rises_from_nothing_to_all_of_it():
    full = AugmentOptions("padded", 4, 0.2, erasing=0.5, mixup=0.4)
    ramped = AugmentOptions("padded", 4, 0.2, erasing=0.5, mixup=0.4, ramp_epochs=2)
    half = ramped.in_epoch(1)
    assert (half.padding, half.min_area, half.erasing, half.mixup) == (2, 0.6, 0.25, 0.2)
    assert torch.equal(first_batch(0, augment=ramped), first_batch(0))
    assert torch.equal(first_batch(2, augment=ramped), first_batch(2, augment=full))


@pytest.mark.slow
def test_rewarming_scales_the_new_weights_updates_alone(run_cli):
    growing = (*TINY, "sparse=width", "sparse.epochs_each_stage=[1,-1]", "steps=5", "scheduler=constant")
    # The one step at full width is a quarter of the way through the re-warming, where it peaks.
    plain, rewarmed = (completed(run_cli(*growing, *more)) for more in ((), ["sparse.rewarm=3"]))
    usual, head = (run.checkpoint()["state_dict"]["head.weight"] for run in (plain, rewarmed))
    assert torch.equal(head[:, :8], usual[:, :8]) and usual[:, 8:].any()
    torch.testing.assert_close(head[:, 8:], 3 * usual[:, 8:])  # they start at zero


def test_what_the_new_units_carry_is_logged(run_cli):
    def size(tensor):
        return tensor.square().mean().sqrt().item()

    run = completed(run_cli(*ANY_MODEL, "model=mlp_bn", "sparse=width", "sparse.epochs_each_stage=[1,-1]"))
    head = run.checkpoint()["state_dict"]["head.weight"]
    assert run.metrics[0]["new_unit_weight"] == ""
    assert run.summary["new_unit_weight"] == pytest.approx(size(head[:, 50:]) / size(head[:, :50]))
    run = completed(run_cli(*TINY, "model.blocks=2", "sparse=depth", "sparse.epochs_each_stage=[1,-1]"))
    old, new = (run.checkpoint()["state_dict"][f"blocks.{block}.bn2.weight"] for block in (0, 1))
    assert run.summary["new_unit_weight"] == pytest.approx(size(new) / size(old))


@pytest.mark.device
@pytest.mark.parametrize(
    ("strategy", "level"),
    [
        (("sparse=compound", "sparse.rewarm=2", "sparse.rewarm_epochs=2"), "O3"),
        (("sparse=width", "sparse.rewarm=2", "accumulate=2"), "O2"),
        (("sparse=prune", "sparse.sparsity=0.5"), "O1"),
        (("sparse=lottery", "sparse.rounds=1", "epochs=2"), "O0"),
    ],
)
@pytest.mark.slow_after(1)
def test_muon_trains_quicknet_under_each_strategy_and_resumes(run_cli, device, strategy, level):
    quick = (*TINY, "model=quicknet", "model.blocks=2", "optimizer=muon", "scheduler=wsd", *strategy)
    quick += (f"amp={level}", f"device={device}")
    whole = completed(run_cli(*quick))
    with stopping_at(6):
        broken = interrupted(run_cli(*quick), 6)
    completed(run_cli(f"resume={broken.folder}"))
    ours, theirs = broken.checkpoint(), whole.checkpoint()
    if device == "cpu":
        assert_same_tensors(ours["state_dict"], theirs["state_dict"])
    state = ours["optimizer"]["state"]
    assert "exp_avg" in state["head.weight"] and set(state["group1.0.weight"]) == {"momentum_buffer"}
    first, last = (it["state_dict"]["whitening.filters"] for it in (whole.checkpoint("stage_0.pth.tar"), ours))
    assert torch.equal(first, last) and first.abs().max() != 1  # fitted, and not the identity that it is built with
    losses = column(whole, "train_loss")
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_muon_on_two_ranks_makes_the_steps_of_one(run_cli):
    common = (*ANY_MODEL, "model=lenet300", "optimizer=muon", "sparse=width", "sparse.rewarm=2", "epochs=2")
    one, two = (completed(run_cli(*common, f"devices={count}")) for count in (1, 2))
    assert column(two, "train_loss") == pytest.approx(column(one, "train_loss"), rel=1e-2)
