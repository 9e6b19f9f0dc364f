import functools

import pytest
import torch

from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.strategy import Growth
from runner.sparse.stages import ModelState, RunFacts
from tests.sparse.marks import slow
from tests.support import MODELS, TINY


def column(run, name, kind=int):
    return [kind(row[name]) for row in run.metrics]


@pytest.mark.parametrize("kind", ["compound", *slow("width", "depth")])
def test_a_run_ends_as_the_plain_model_on_one_unbroken_schedule(run_cli, kind):
    run = run_cli(*TINY, f"sparse={kind}", "sparse.epochs_each_stage=[1,2,-1]", "epochs=4", "scheduler=linear")
    assert run.code == 0, run.output
    assert column(run, "stage") == [0, 1, 1, 2]
    assert column(run, "lr", float) == pytest.approx([0.1 * (1 - step / 16) for step in (3, 7, 11, 15)])
    for row in (run.metrics[1], run.metrics[3]):
        assert row["val_acc1_after_change"] == row["val_acc1_before_change"] != ""
    plain = MODELS["convnet"](in_channels=3, width=16)
    plain.load_state_dict(run.checkpoint()["state_dict"], strict=True)
    assert run.checkpoint()["optimizer"]["state"].keys() == dict(plain.named_parameters()).keys()
    assert run.checkpoint("model_best.pth.tar")["stage"] == 2
    for index, stage in enumerate(run.summary["stages"]):
        scored = run_cli("mode=eval", f"weights={run.folder / f'stage_{index}.pth.tar'}", "amp=O0").summary
        assert (scored["params"], scored["val_acc1"]) == (stage["params"], stage["val_acc1"])


@pytest.mark.slow
def test_each_stage_is_compiled_anew_and_trains_as_it_does_uncompiled(run_cli, monkeypatch):
    head_widths = []

    def backend(graph, inputs):  # torch's own needs a C++ compiler, and a minute
        head_widths.extend(value.shape[1] for value in inputs if value.dim() == 2)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    settings = (*TINY, "model.blocks=2", "sparse=compound", "sparse.epochs_each_stage=[1,1]", "epochs=2")
    compiled, eager = (run_cli(*settings, "device.channels_last=false", f"compile={on}") for on in ("true", "false"))
    assert head_widths == [8, 16]
    torch.testing.assert_close(compiled.checkpoint()["state_dict"], eager.checkpoint()["state_dict"])


def test_a_stage_sets_its_own_scale_image_size_batch_and_rate(run_cli):
    lists = ("widths=[0.75,1]", "image_sizes=[4,8]", "batch_sizes=[32,16]", "lr_scales=[3,1]", "width_multiple=1")
    run = run_cli(*TINY, "epochs=2", "scheduler=constant", "sparse=width", *(f"sparse.{item}" for item in lists))
    assert (column(run, "image_size"), column(run, "batch_size"), column(run, "step")) == ([4, 8], [32, 16], [2, 6])
    assert column(run, "lr", float) == pytest.approx([0.3, 0.1])
    assert run.checkpoint("stage_0.pth.tar")["state_dict"]["head.weight"].shape[1] == 12


@pytest.mark.parametrize(
    ("arguments", "stages", "notice"),
    [
        *slow((["epochs=5"], [0, 0, 1, 1, 1], "stage 0 (depth 50%)")),
        (["epochs=1"], [0], "one stage, at full size"),
        *slow((["sparse.full_share=null", "epochs=2"], [0, 1], "2 stages: the run is too short")),
        (["sparse.full_share=null", "epochs=2", "steps=8", "model.blocks=2"], [0, 0, 1], "too few blocks"),
    ],
)
def test_an_unset_schedule_fits_the_run_and_says_so(run_cli, arguments, stages, notice):
    run = run_cli(*TINY, "sparse=depth", *arguments)
    assert column(run, "stage") == stages
    assert notice in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=lenet300", "sparse=depth"], "model=lenet300 has no repeated blocks"),
        (["sparse=width", "sparse.epochs_each_stage=[1,1,-1]", "steps=8"], "steps=8 does not fit"),
        (["sparse=width", "model.width=8", "sparse.width_multiple=8"], "in multiples of sparse.width_multiple=8"),
        (["sparse=width", "sparse.image_sizes=[4,6]"], "must end at the size"),
        (["sparse=resolution", "sparse.image_sizes=[0.5,8]"], "must end at 1"),
        (["model=lenet300", "sparse=width", "sparse.image_sizes=[4,8]"], "cannot take 3x4x4 images"),
    ],
)
def test_what_cannot_work_is_refused_before_step_one(run_cli, arguments, message):
    run = run_cli(*(item for item in TINY if not item.startswith("model.")), *arguments)
    assert run.code == 1
    assert message in run.output
    assert not list(run.folder.glob("*.pth.tar"))


@pytest.mark.slow
def test_cohort_rates_leave_the_first_cohort_alone_and_scale_the_second(run_cli):
    common = (*TINY, "sparse=width", "sparse.widths=[0.5,1]", "sparse.width_multiple=1", "steps=2")
    common += ("scheduler=constant", "sparse.init=pairs")
    start, plain, scaled = (
        run_cli(*common, *extra).checkpoint()["state_dict"]["head.weight"]
        for extra in (["sparse.lr_scales=[1,1e-20]"], [], ["sparse.cohort_lr=true"])
    )
    ratio = start[:, 8:].norm() / start[:, :8].norm()
    assert torch.allclose((scaled - start)[:, :8], (plain - start)[:, :8], atol=1e-6)
    assert torch.allclose((scaled - start)[:, 8:], ratio * (plain - start)[:, 8:], atol=1e-6)


def test_optimizer_state_and_ema_pass_through_a_widening():
    growth = Growth(GrowthOptions(epochs_each_stage=(1, 1)))
    growth.plan(RunFacts(lambda seed: MODELS["lenet300"](), (1, 28, 28), 0, 8, lambda batch: 5, epochs=2))
    weights = growth.begin(ModelState(MODELS["lenet300"]().state_dict())).weights
    old = {"step": torch.tensor(5.0), "exp_avg": torch.randn(50, 150), "exp_avg_sq": torch.rand(50, 150) + 1}
    state = growth.enter(ModelState(weights, {"fc2.weight": dict(old)}, ema=dict(weights)), 1)
    new = state.optimizer["fc2.weight"]
    assert new["step"] == 5
    assert torch.equal(new["exp_avg"], torch.nn.functional.pad(old["exp_avg"], (0, 150, 0, 50)))
    assert torch.equal(new["exp_avg_sq"], old["exp_avg_sq"].repeat(2, 2))
    assert all(torch.equal(state.ema[name], weight) for name, weight in state.weights.items())


@pytest.mark.slow
def test_a_last_stage_may_be_shorter_than_an_epoch_and_the_rate_still_decays(run_cli):
    schedule = ("sparse=width", "sparse.epochs_each_stage=[2,1]", "sparse.last_epoch_share=0.5", "scheduler=linear")
    run = run_cli(*TINY, *schedule)
    assert (column(run, "step"), column(run, "stage")) == ([4, 8, 10], [0, 0, 1])
    assert column(run, "lr", float)[-1] == pytest.approx(0.1 / 10)


@pytest.mark.parametrize(("width", "widths", "first"), [(24, None, 16), (8, None, 4), (2, None, 1), (16, (0.7, 1), 12)])
def test_auto_rounds_to_the_largest_multiple_at_which_the_model_shrinks(width, widths, first):
    facts = RunFacts(lambda seed: MODELS["convnet"](width=width, blocks=1), (1, 8, 8), 0, 8, lambda batch: 5, epochs=2)
    small, _ = Growth(GrowthOptions(widths=widths, full_share=0.6)).plan(facts)
    assert small.architecture["shapes"]["head.weight"] == [10, first]
