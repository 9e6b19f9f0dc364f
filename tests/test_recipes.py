"""Every file in recipes/ composes and runs, and the published protocols are the ones configured."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from runner.config.load import load_config
from runner.data.cifar import CIFAR10_CLASSES
from runner.data.mnist import SAMPLE_FOLDER
from runner.run.build import build_schedule
from tests.support import ROOT, printed_values

RECIPES = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))
# The ResNets' checkpoints take hundreds of megabytes an epoch, so the runs here swap the model.
# test_imagenet.py trains the real ResNet-50.
SMALL_MODEL = ("model=convnet", "model.width=16")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("tree"), np.random.default_rng(0)
    for split in ("train", "val"):
        for name in CIFAR10_CLASSES:
            (root / split / name).mkdir(parents=True)
            Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(root / split / name / "0.JPEG")
    return root


@pytest.fixture(scope="module")
def printed():
    """The configs that this file's tests have composed so far."""
    return {}


@pytest.fixture
def compose(run_cli, printed):
    def composed(recipe, *overrides):
        if (recipe, overrides) not in printed:
            run = run_cli("--cfg", "job", f"recipe={recipe}", *overrides)
            assert run.code == 0, run.output
            printed[recipe, overrides] = run.output
        return printed_values(printed[recipe, overrides])

    return composed


@pytest.fixture
def run_briefly(run_cli, compose, tree):
    """One step an epoch, and as few epochs as pass through every stage."""

    def run(recipe, *overrides):
        config = load_config(compose(recipe, *overrides))
        small = ["limit_train_batches=1", "limit_val_batches=1", "batch_size=8", "workers=0"]
        if config.dataset.kind != "synthetic":
            small.append(f"dataset.root={SAMPLE_FOLDER if 'mnist' in config.dataset.kind else tree}")
        if config.dataset.kind == "imagenet":
            small += ["dataset.image_size=32", "dataset.train_size=24", "dataset.resize=36"]
            if sizes := getattr(config.sparse, "image_sizes", None):
                small.append(f"sparse.image_sizes={[12, 16, 24][-len(sizes) :]}".replace(" ", ""))
        if config.model.kind == "torchvision":
            small += SMALL_MODEL
        stages = len(getattr(config.sparse, "epochs_each_stage", None) or ())
        small += [f"sparse.epochs_each_stage={[1] * stages}".replace(" ", "")] if stages else []
        small.append(f"epochs={stages or min(config.epochs, 2)}" if config.steps is None else "steps=1")
        finished = run_cli(f"recipe={recipe}", *small, *overrides)
        assert finished.code == 0, finished.output
        return config, finished

    return run


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_after(2)
def test_a_recipe_runs_to_its_full_size_and_sparsity(run_briefly, recipe):
    config, run = run_briefly(recipe, "device=cpu")
    summary, sparse = run.summary, config.sparse
    assert summary["status"] == "completed"
    assert (run.folder / "checkpoint.pth.tar").is_file()
    if sparse.kind in ("width", "depth", "compound"):
        assert summary["stages"][0]["params"] < summary["params"]
        assert not run.checkpoint()["architecture"]
    if sparse.kind != "lottery":
        assert summary["sparsity"] == pytest.approx(getattr(sparse, "sparsity", 0), abs=1e-3)
    else:
        left = {stage["name"]: round(100 * (1 - stage["sparsity"]), 1) for stage in summary["stages"]}
        published = {"round 7": 21.1, "round 9": 13.5, "round 15": 3.6, "reinit 7": 21.1, "reinit 15": 3.6}
        assert {name: left[name] for name in published} == published
    shutil.rmtree(run.folder)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("imagenet_resnet50_v2", ("sparse=prune", "ema.every=1")),
        ("imagenet_resnet50_v2", ("sparse=width", "ema.every=1")),
        ("imagenet_resnet50_width", ("sparse=none", "optimizer=adamw")),
        ("imagenet_resnet50_depth", ("sparse=prune",)),
        ("imagenet_resnet50_prune", ("sparse=lottery", "sparse.rounds=1", "optimizer=adam")),
        ("lottery_lenet", ("sparse=prune", "optimizer=sgd")),
        ("prune_lenet", ("sparse=none",)),
    ],
)
@pytest.mark.slow
def test_a_recipe_runs_with_other_options(run_briefly, device, recipe, overrides):
    _, run = run_briefly(recipe, *overrides, f"device={device}")
    chosen = dict(override.split("=") for override in overrides if "." not in override)
    assert chosen.items() <= run.summary["hparams"].items()
    assert run.summary["device"] == device
    saved = run.checkpoint()
    if saved["ema"]:
        assert all(saved["ema"][name].shape == weight.shape for name, weight in saved["state_dict"].items())
        assert all(torch.equal(saved["ema"][name] != 0, mask) for name, mask in saved["masks"].items())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_after(3)
def test_a_recipe_takes_an_npu_and_its_optimizer(compose, recipe):
    own = load_config(compose(recipe))
    twin = "npu_fused_sgd" if own.optimizer.kind == "sgd" else "npu_fused_adam"
    config = load_config(compose(recipe, "device=npu", f"optimizer={twin}", "sparse=none"))
    assert (config.device.kind, config.optimizer.kind, config.sparse.kind) == ("npu", twin, "none")
    assert (config.model, config.dataset) == (own.model, own.dataset)
    # Muon's rate suits no other optimizer, so Adam keeps its own.
    assert config.optimizer.lr == (1e-3 if own.optimizer.kind == "muon" else own.optimizer.lr)


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ("imagenet_resnet50", {0: 0.1, 29: 0.1, 30: 0.01, 59: 0.01, 60: 0.001, 89: 0.001}),
        # 0.5 (0.01 + 0.99 e / 5) while warming up, then 0.25 (1 + cos(pi (e - 5) / 595)): 36, 72 and 144 degrees.
        (
            "imagenet_resnet50_v2",
            {0: 0.005, 1: 0.104, 4: 0.401, 5: 0.5, 124: 0.452254, 243: 0.327254, 481: 0.0477458, 599: 3.48479e-6},
        ),
    ],
)
def test_the_learning_rate_is_torchvisions_through_each_epoch(compose, recipe, rates):
    config = load_config(compose(recipe))
    schedule = build_schedule(config)
    for within in (0, 0.99):
        ours = {epoch: config.optimizer.lr * schedule.factor(epoch + within, config.epochs) for epoch in rates}
        assert ours == pytest.approx(rates, rel=1e-5)


def test_a_run_of_v2_warms_up_and_does_not_decay_norms(run_briefly):
    _, run = run_briefly("imagenet_resnet50_v2", "epochs=6", "device=cpu")
    assert [float(row["lr"]) for row in run.metrics] == pytest.approx([0.005, 0.104, 0.203, 0.302, 0.401, 0.5])
    saved = run.checkpoint()
    decay = {name: group["weight_decay"] for group in saved["optimizer"]["param_groups"] for name in group["params"]}
    for name, value in decay.items():
        is_norm = f"{name.rpartition('.')[0]}.running_mean" in saved["state_dict"]
        assert value == (0 if is_norm else 2e-5)


@pytest.mark.parametrize(
    ("recipe", "differences"),
    [
        ("ascend_resnet50", {"epochs": 1, "batch_size": 128, "workers": 40}),
        ("imagenet_resnet50_width", {"sparse": {"kind": "width", "epochs_each_stage": [10, 20, -1]}}),
        ("imagenet_resnet50_depth", {"sparse": {"kind": "depth", "epochs_each_stage": [10, 20, -1]}}),
        ("imagenet_resnet50_prune", {"sparse": {"kind": "prune", "sparsity": 0.8}}),
    ],
)
def test_the_variants_differ_from_v1_only_as_they_say(compose, recipe, differences):
    base, variant = compose("imagenet_resnet50"), compose(recipe)
    assert (base["model"]["name"], base["batch_size"], base["optimizer"]["weight_decay"]) == ("resnet50", 256, 1e-4)
    assert {key for key in base if base[key] != variant[key]} == differences.keys()
    for key, value in differences.items():
        assert value.items() <= variant[key].items() if key == "sparse" else value == variant[key]
