"""`weights=SMALL` with growth, and models that come trained."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import DenseNet, VisionTransformer

from runner.errors import UserError
from runner.sparse import sparse_model_depth
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.strategy import Growth
from runner.sparse.stages import ModelState, RunFacts, enter_stage
from tests.sparse.growth.nets import roughen
from tests.sparse.marks import slow
from tests.support import MODELS, TINY, assert_same_tensors

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def planned(build, kind, from_weights=True, **options):
    def build_model(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return build()

    growth = Growth(GrowthOptions(kind, **{"init": "preserve", "keep_stem": True, **options}))
    facts = RunFacts(build_model, (3, 8, 8), 0, 4, lambda batch: 2, epochs=4, from_weights=from_weights)
    return growth, growth.plan(facts), build_model(0)


def grown(tensors, build, kind, **options):
    growth, stages, model = planned(build, kind, **options)
    model.load_state_dict(enter_stage(growth, stages, 0, growth.adopt(model, tensors)).weights)
    return model.eval()


def trained(model):
    roughen(model, IMAGES)
    return model.eval()


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


def flat(stream, inner, blocks, classes=5):
    """With fewer blocks, the later layers have other numbers."""
    layers = [nn.Conv2d(3, stream[0], 1)]
    for width, following, hidden, count in zip(stream, stream[1:], inner, blocks, strict=False):
        for _ in range(count):
            branch = nn.Conv2d(width, hidden, 1), nn.BatchNorm2d(hidden), nn.ReLU(), nn.Conv2d(hidden, width, 1)
            layers.append(Residual(*branch))
        layers.append(nn.Conv2d(width, following, 1, 2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * stream[-1], classes))


@pytest.mark.parametrize("seed", [0, 1, *slow(2, 3, 4, 5)])
def test_any_smaller_form_is_recognised_and_keeps_its_outputs(seed):
    draw, whole = random.Random(seed), ([8, 10, 6], [12, 9], [3, 4])
    torch.manual_seed(seed)
    small = trained(flat(*([draw.randint(1, most) for most in sizes] for sizes in whole)))
    large = grown(small.state_dict(), lambda: flat(*whole), "compound", init=("preserve", "pairs")[seed % 2])
    torch.testing.assert_close(large(IMAGES), small(IMAGES), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sizes", [(16, 16, 6), (16, 6, 6)])
def test_shapes_decide_between_runs_whose_layers_are_named_alike(sizes):
    def perceptron(*hidden):
        layers = [layer for pair in itertools.pairwise((192, *hidden)) for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *layers, nn.Linear(hidden[-1], 5))

    small = perceptron(*sizes)
    growth, _, model = planned(lambda: perceptron(16, 16, 6, 6), "depth")
    assert growth.adopt(model, small.state_dict()).architecture["absent"].keys() == (
        {"7", "8"} if sizes[1] == 16 else {"3", "4"}
    )


def test_joined_channels_are_told_apart():
    class Dense(nn.Module):
        def __init__(self, rate, stem):
            super().__init__()
            self.features = DenseNet(rate, (3,), stem, 2).features
            self.head = nn.Linear(stem + 3 * rate, 5)

        def forward(self, images):
            return self.head(self.features(images).mean((2, 3)))

    small = trained(Dense(3, 7))
    large = grown(small.state_dict(), lambda: Dense(8, 10), "width")
    torch.testing.assert_close(large(IMAGES), small(IMAGES), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("heads", "keep_head_size"), [(4, False), (2, True)])
def test_a_transformer_has_narrower_heads_or_fewer(heads, keep_head_size, caplog):
    small = trained(VisionTransformer(8, 4, 1, heads, 12, 10, num_classes=5))
    with torch.no_grad():
        small.encoder.layers[0].self_attention.in_proj_weight *= 4  # so that the heads attend differently
        small.heads.head.weight.normal_()
    build = partial(VisionTransformer, 8, 4, 1, 4, 24, 16, num_classes=5)
    large = grown(small.state_dict(), build, "width", grow_heads=True, keep_head_size=keep_head_size)
    torch.testing.assert_close(large(IMAGES), small(IMAGES), atol=1e-4, rtol=0)
    assert ("add sparse.keep_head_size=true" in caplog.text) != keep_head_size


def test_other_classes_get_a_new_head_on_the_same_features():
    small = trained(flat([4, 4, 3], [4, 4], [1, 1], classes=9))
    large = grown(small.state_dict(prefix="model.net."), lambda: flat([4, 4, 3], [4, 4], [2, 2]), "depth")
    torch.testing.assert_close(large[:-1](IMAGES), small[:-1](IMAGES))
    assert large(IMAGES).shape == (4, 5)


def resnet(width=8, depth=14, channels=3):
    return MODELS["resnet20"](channels, depth=depth, width=width)


@pytest.mark.parametrize(
    ("tensors", "kind", "options", "message"),
    [
        (lambda: resnet(16), "width", {}, r"stem.0.weight is \[16, 3, 3, 3\] in the file and \[8, 3, 3, 3\]"),
        (lambda: resnet(4, channels=1), "width", {}, r"stem.0.weight is \[4, 1, 3, 3\].*dimension 1 cannot grow"),
        (lambda: resnet(4, 20), "compound", {}, "the file has layer1.2.conv1.weight, which the model lacks"),
        (lambda: resnet(4, 8), "width", {}, "lacks layer1.1.conv1.weight.*sparse=compound"),
        (lambda: resnet(4, 8), "depth", {}, "stem.0.weight is.*sparse=compound"),
        (lambda: MODELS["toy"](), "compound", {}, "lacks stem.0.weight"),
        (lambda: resnet(), "width", {}, "already the size"),
        (lambda: resnet(6), "width", {"epochs_each_stage": (1, -1)}, "first stage is smaller.*stem.0.weight"),
        (lambda: resnet(), "resolution", {"widths": (0.5, 1), "image_sizes": (4, 8)}, "already the size"),
    ],
)
@pytest.mark.slow_after(3)
def test_a_file_that_cannot_be_a_smaller_form_is_refused(tensors, kind, options, message):
    with pytest.raises(UserError, match=message):
        grown(tensors().state_dict(), resnet, kind, **options)


def test_a_stage_that_a_wrapper_saved_is_grown():
    small = resnet()
    small.save_pretrained = None  # so that its state is in a key too
    sparse_model_depth(small, torch.optim.SGD(small.parameters()), 9, [1, -1], widths=[0.5, 1])(IMAGES)
    large = grown(trained(small).state_dict(prefix="net."), resnet, "compound")
    torch.testing.assert_close(large(IMAGES), small(IMAGES), atol=1e-4, rtol=0)


def test_layers_that_disagree_with_each_other_are_refused():
    tensors = resnet(4).state_dict() | {"layer2.1.conv2.weight": torch.zeros(8, 7, 3, 3)}
    with pytest.raises(UserError, match=r"layer2.1.conv2.weight is \[8, 7, 3, 3\].*call for \[8, 8, 3, 3\]"):
        grown(tensors, resnet, "width")


@pytest.mark.slow
def test_a_run_grows_from_a_file_shows_both_scores_and_resumes_without_it(run_cli, tmp_path):
    small = run_cli(*TINY, "model.width=6", "model.blocks=1", "epochs=2")
    first = small.checkpoint()["state_dict"]
    save_file({f"model.{name}": tensor.contiguous() for name, tensor in first.items()}, file := tmp_path / "other.st")
    settings = (*TINY, "model.blocks=2", "sparse=compound", "sparse.rewarm=2", "sparse.init=preserve")
    settings += ("scheduler=constant", f"weights={file}")
    whole, begun = run_cli(*settings, "epochs=2"), run_cli(*settings, "epochs=1")
    assert whole.code == 0, whole.output
    row = whole.metrics[0]
    assert row["val_acc1_before_change"] == row["val_acc1_after_change"] == small.metrics[-1]["val_acc1"]
    assert float(row["new_unit_weight"]) > 0 and whole.metrics[1]["val_acc1_after_change"] == ""
    MODELS["convnet"](3, width=16, blocks=2).load_state_dict(whole.checkpoint()["state_dict"])
    file.unlink()
    resumed = run_cli(f"resume={begun.folder}", "epochs=2")
    assert resumed.code == 0, resumed.output
    assert_same_tensors(resumed.checkpoint()["state_dict"], whole.checkpoint()["state_dict"])


@pytest.mark.slow
def test_listed_stages_follow_the_file(run_cli):
    small = run_cli(*TINY, "model.width=4", "epochs=1")
    stages = ("sparse=width", "sparse.epochs_each_stage=[1,1]", "sparse.cohort_lr=true", "epochs=2", "workers=0")
    run = run_cli(f"weights={small.folder}", "model.width=16", "amp=O0", *stages)
    assert run.code == 0, run.output
    assert run.checkpoint("stage_0.pth.tar")["state_dict"]["head.weight"].shape == (10, 8)
    assert [row["val_acc1_after_change"] for row in run.metrics] == [
        small.metrics[0]["val_acc1"],
        run.metrics[0]["val_acc1"],
    ]


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 5))


STORED = mlp().state_dict()


def loads():
    model = mlp()
    model.load_state_dict(STORED)
    return model


def copies_a_backbone():
    model = mlp()
    model[1].weight.data.copy_(STORED["1.weight"])
    return model


def seeds_itself():
    torch.manual_seed(7)
    return mlp()


def has_its_own_generator():
    model, generator = mlp(), torch.Generator().manual_seed(7)
    for weight in model.parameters():
        nn.init.normal_(weight, generator=generator)
    return model


def freezes_what_it_loads():
    model = copies_a_backbone()
    model[1].requires_grad_(False)
    return model


def first_stage(build, **options):
    growth, stages, model = planned(build, "width", from_weights=False, epochs_each_stage=(1, -1), **options)
    return enter_stage(growth, stages, 0, ModelState(model.state_dict())).weights


@pytest.mark.parametrize("build", [loads, copies_a_backbone])
def test_a_model_that_comes_trained_is_shrunk_only_on_request(build):
    with pytest.raises(UserError, match=r"comes trained \(it loads 1.weight.*shrink_trained=true"):
        first_stage(build)
    assert torch.equal(first_stage(build, shrink_trained=True)["1.weight"], STORED["1.weight"][:8])


@pytest.mark.parametrize("build", [seeds_itself, has_its_own_generator, freezes_what_it_loads])
def test_a_model_that_loses_no_training_is_shrunk(build):
    assert len(first_stage(build)["3.weight"]) == 8


def test_numpys_draws_with_a_fixed_seed_look_loaded_and_the_refusal_says_so():
    def build(seed):
        model, generator = mlp(), np.random.default_rng(seed)
        for weight in model.parameters():
            weight.data.copy_(torch.from_numpy(generator.normal(size=weight.shape)))
        return model

    assert len(first_stage(partial(build, None))["3.weight"]) == 8
    with pytest.raises(UserError, match=r"outside torch with a fixed seed.*shrink_trained=true"):
        first_stage(partial(build, 7))


def test_a_trial_pass_through_instance_norm_is_not_training():
    def build():
        model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.InstanceNorm2d(8, track_running_stats=True), nn.Conv2d(8, 5, 8))
        model(IMAGES)
        return model

    assert len(first_stage(build)["0.weight"]) == 4
