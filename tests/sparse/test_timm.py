"""The strategies on timm's own tiny models, which are built from the classes of its real ones."""

import pytest
import torch

import runner
from runner.models.zoo import timm_model
from tests.hardware.runs import ANY_MODEL, completed, interrupted, stopping_at, trained_state
from tests.seams.kit import column
from tests.sparse.channels.test_cuts import assert_same_outputs, cut, flops
from tests.sparse.growth.nets import count, largest_change, roughen, stages
from tests.sparse.marks import slow

pytest.importorskip("timm")

TIMM = (*ANY_MODEL, "model=timm", "dataset.image_size=32", "epochs=2")


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(4, 3, 32, 32)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("test_efficientnet", "width"),
        ("test_byobnet", "width"),
        ("test_convnext", "width+depth"),
        ("test_vit", "width+depth"),
    ],
)
@pytest.mark.slow
def test_growth_keeps_the_outputs(images, name, kind):
    model = timm_model(name, (3, 32, 32), 10)
    small, full = stages(model, images, kind, (0.5, 1.0))
    assert count(small) < (0.3 if kind == "width" else 0.2) * count(model)
    assert repr(full) == repr(model)
    assert largest_change([small, full], images) < 1e-4


@pytest.mark.parametrize(
    ("name", "under_layer_norm"),
    [
        ("test_efficientnet", ()),
        ("test_byobnet", ()),
        ("test_convnext", ("stem", "*.downsample")),
        ("test_vit", ("pos_embed",)),
    ],
)
@pytest.mark.slow
def test_a_cut_meets_its_target_and_equals_the_silenced_model(images, caplog, name, under_layer_norm):
    model = timm_model(name, (3, 32, 32), 10)
    roughen(model, images)
    small, silenced = cut(model, images[:2], flops=0.7, exclude=under_layer_norm)
    assert 0.66 <= flops(small, images) / flops(model, images) <= 0.7
    assert_same_outputs(small, silenced, images)
    assert "at full width" not in caplog.text  # what was excluded needs no notice


@pytest.mark.parametrize(
    ("name", "strategy"), [("test_convnext", "compound"), ("test_resnet", "channels"), ("test_nfnet", "rigl")]
)
@pytest.mark.slow
def test_a_run_resumes_exactly_and_loads(run_cli, name, strategy):
    command = (*TIMM, f"model.name={name}", f"sparse={strategy}")
    unbroken = completed(run_cli(*command))
    with stopping_at(3):
        stopped = interrupted(run_cli(*command), 3)
    completed(run_cli(f"resume={stopped.folder}"))
    torch.testing.assert_close(trained_state(stopped), trained_state(unbroken), rtol=0, atol=0)
    loaded = runner.load_model(stopped.folder / "checkpoint.pth.tar")
    torch.testing.assert_close(dict(loaded.state_dict()), dict(trained_state(unbroken)["state_dict"]), rtol=0, atol=0)
    assert loaded(torch.zeros(1, 3, 32, 32)).shape == (1, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("model.name=test_vit_relpos", "sparse=resolution"), ("sparse.image_sizes", "sparse=none")),
        (("model.name=test_vit_relpos", "sparse=resolution", "sparse.image_sizes=[16,32]"), ("cannot take 3x16x16",)),
        (
            ("model.name=test_resnet", "sparse=channels", "sparse.start_epoch=0"),
            ("No gradient reaches layer1.0.conv1",),
        ),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_training(run_cli, overrides, words):
    run = run_cli(*TIMM, *overrides)
    assert run.code == 1 and all(word in run.output for word in words) and "Traceback" not in run.output, run.output
    assert not (run.folder / "checkpoint.pth.tar").exists()


@pytest.mark.parametrize("name", ["test_vit", *slow("deit_tiny_distilled_patch16_224")])
@pytest.mark.slow
def test_a_vit_starts_on_fewer_patches(run_cli, name):
    run = completed(run_cli(*TIMM, f"model.name={name}", "dataset.image_size=48", "sparse=resolution"))
    assert column(run, "image_size") == [32, 48]


def test_a_vit_takes_a_size_that_its_patches_do_not_fill():
    assert timm_model("test_vit3", (3, 40, 40), 10)(torch.zeros(1, 3, 40, 40)).shape == (1, 10)


_FAMILIES = ("test_efficientnet", "test_convnext", "test_byobnet", "test_nfnet", "test_vit", "mobilenetv3_small_050")
_FAMILIES += ("test_mambaout", "regnetx_002", "levit_128s")


@pytest.mark.parametrize("name", ["test_resnet", *slow(*_FAMILIES)])
def test_a_cut_model_knows_its_features_and_takes_a_new_head(images, name):
    model = timm_model(name, (3, 32, 32), 10)
    small, _ = cut(model, images[:2], flops=0.15)
    assert small.num_features < model.num_features
    assert small.num_features in small.forward_features(images).shape[1:]
    assert small.forward_head(small.forward_features(images), pre_logits=True).shape == (4, small.head_hidden_size)
    small.reset_classifier(3)
    assert small.eval()(images).shape == (4, 3)
