"""`python -m runner.imagenet`, as the users of PyTorch's ImageNet example call it."""

import os
import shlex
import shutil
import subprocess
import sys
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from runner import cli
from runner.cli import imagenet
from runner.training.live import LiveStage
from tests.support import Run, assert_same_tensors, needs_simulation, without_pictures

ARCH = "shufflenet_v2_x0_5"
SMALL = ("-j", "0", "-b", "4", "--no-accel", "dataset.image_size=28", "amp=O0")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("tree") / "my images", np.random.default_rng(0)
    for split, count in (("train", 2), ("val", 3)):
        for name in ("n01", "n02", "n03"):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(256, size=(40, 48, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{number}.JPEG")
    return root


@pytest.fixture
def script(tmp_path, monkeypatch, capfd):
    """Runs it in an empty working folder. The result's folder is the run's that it made, or else the last one."""
    monkeypatch.chdir(tmp_path)
    folders = [tmp_path]

    def run(*arguments):
        capfd.readouterr()
        with without_pictures():
            code = imagenet.main([str(argument) for argument in arguments])
        folders.extend(set(tmp_path.glob("outputs/*")) - set(folders))
        return Run(code, "".join(capfd.readouterr()), folders[-1])

    return run


@pytest.fixture
def translated(script, monkeypatch):
    """The settings that reach the runner, which is not started."""

    def run(*arguments):
        received = []
        monkeypatch.setattr(cli, "main", lambda overrides: received.extend(overrides) or 0)
        completed(script(*arguments))
        return dict(override.split("=", 1) for override in received if not override.startswith("hydra."))

    return run


def completed(run):
    assert run.code == 0, run.output
    return run


def printed_command(run):
    lines = run.output.splitlines()
    return shlex.split(lines[lines.index("Equivalent command:") + 1])


def original_checkpoint(path, epoch):
    """What the original saves: 1,000 outputs whatever the data, behind DataParallel."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(ARCH)
    model.fc.bias.data[3:] = -100  # as training on three classes leaves them
    model(torch.randn(8, 3, 28, 28)).square().mean().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.1)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = parameter.grad
    content = {
        "epoch": epoch,
        "arch": ARCH,
        "state_dict": {f"module.{name}": tensor for name, tensor in model.state_dict().items()},
        "best_acc1": torch.tensor(99.0),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    torch.save(content, path)
    return model.eval()


def original_loss(model, tree):
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    pipeline = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor(), normalise])
    images, labels = zip(*torchvision.datasets.ImageFolder(tree / "val", pipeline), strict=True)
    with torch.no_grad():
        return float(torch.nn.functional.cross_entropy(model(torch.stack(images)), torch.tensor(labels)))


@pytest.mark.slow
def test_ascends_porting_command_leaves_a_checkpoint_that_torchvision_loads(script, tree, tmp_path):
    flags = (
        "--batch-size 128 --lr 0.1 --epochs 1 --arch resnet50 --world-size 1 --rank 0 --workers 4000 "
        "--momentum 0.9 --weight-decay 1e-4 --gpu 0"
    )
    run = completed(script(tree, *flags.split(), "dataset.image_size=32"))
    saved = torch.load(tmp_path / "checkpoint.pth.tar", weights_only=True)
    assert (saved["epoch"], saved["arch"]) == (1, "resnet50")
    group = saved["optimizer"]["param_groups"][0]
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (0.1, 0.9, 1e-4)
    with torch.device("meta"):
        model = torchvision.models.resnet50(num_classes=3)
    model.load_state_dict(saved["state_dict"], assign=True)
    assert (tmp_path / "model_best.pth.tar").is_file()
    assert "workers=4000 is more than this machine can use" in run.output
    shutil.rmtree(run.folder)  # 600 MB


@pytest.mark.slow
def test_the_printed_command_trains_the_same_weights(script, run_cli, tree):
    run = completed(script(tree, "-a", ARCH, "--epochs", "1", "--seed", "7", *SMALL))
    command = printed_command(run)
    assert command[:3] == ["python", "-m", "runner"]
    assert_same_tensors(completed(run_cli(*command[3:])).checkpoint()["state_dict"], run.checkpoint()["state_dict"])


@pytest.mark.slow
def test_its_own_checkpoint_resumes_bit_for_bit_and_evaluates(script, tree, tmp_path):
    unbroken = completed(script(tree, "-a", ARCH, "--epochs", "2", "--lr", "0.01", *SMALL))
    completed(script(tree, "-a", ARCH, "--epochs", "1", "--lr", "0.01", *SMALL))
    run = completed(script(tree, "-a", ARCH, "--epochs", "2", "--resume", "checkpoint.pth.tar", *SMALL))
    assert run.folder != unbroken.folder
    assert_same_tensors(torch.load(tmp_path / "checkpoint.pth.tar")["state_dict"], unbroken.checkpoint()["state_dict"])
    scored = completed(script(tree, "-e", "--resume", "checkpoint.pth.tar", *SMALL))
    assert scored.summary["val_loss"] == pytest.approx(float(run.metrics[-1]["val_loss"]))


def test_the_originals_checkpoint_scores_as_it_did_there(script, tree, tmp_path):
    model = original_checkpoint(tmp_path / "model_best.pth.tar", epoch=5)
    run = completed(script(tree, "--evaluate", "--resume", "model_best.pth.tar", *SMALL))
    assert run.summary["val_loss"] == pytest.approx(original_loss(model, tree), abs=1e-5)
    assert not (tmp_path / "model_best.pth.tar").is_symlink()


@pytest.mark.slow
def test_the_originals_checkpoint_goes_on_with_its_epoch_rate_momentum_and_best(script, tree, tmp_path, monkeypatch):
    model = original_checkpoint(tmp_path / "checkpoint.pth.tar", epoch=59)
    original = (tmp_path / "checkpoint.pth.tar").read_bytes()
    states, train_step = [], LiveStage.train_step
    monkeypatch.setattr(
        LiveStage,
        "train_step",
        lambda live, *rest: states.append(live.engine.optimizer_state()["state"]) or train_step(live, *rest),
    )
    run = completed(script(tree, "--resume", "checkpoint.pth.tar", "--epochs", "60", *SMALL))
    momentum = {name: value.grad[: 3 if "fc" in name else None] for name, value in model.named_parameters()}
    assert_same_tensors({name: state["momentum_buffer"] for name, state in states[0].items()}, momentum)
    assert (run.checkpoint()["epoch"], run.checkpoint()["best_acc1"]) == (60, 99)
    assert (tmp_path / "checkpoint.pth.tar.1").read_bytes() == original

    run = completed(script(tree, "--resume", "checkpoint.pth.tar", "--epochs", "61", *SMALL))
    assert {row["epoch"]: float(row["lr"]) for row in run.metrics} == pytest.approx({"60": 0.002, "61": 0.0002})


def test_pretrained_weights_come_from_torchvisions_cache_and_a_failed_download_says_where(
    script, tree, tmp_path, monkeypatch
):
    def no_network(*arguments, **keywords):
        raise urllib.error.URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", no_network)
    arguments = (tree, "-a", ARCH, "--pretrained", "--epochs", "1", "--lr", "0", *SMALL)
    run = script(*arguments)
    assert run.code == 1
    cached = Path(run.output.strip().rpartition(" as ")[2].removesuffix("."))
    assert cached.parent == tmp_path / "torch" / "hub" / "checkpoints"

    weights = torchvision.models.get_model(ARCH).state_dict()
    torch.save(weights, cached)
    run = completed(script(*arguments))
    assert "replacing the head" in run.output
    assert torch.equal(run.checkpoint()["state_dict"]["conv1.0.weight"], weights["conv1.0.weight"])


def test_dummy_needs_no_folder_and_has_imagenets_classes(script):
    run = completed(script("--dummy", "-a", ARCH, "--epochs=1", *SMALL, "limit_train_batches=1", "limit_val_batches=1"))
    assert "1,281,167 images to train" in run.output
    assert run.checkpoint()["state_dict"]["fc.weight"].shape == (1000, 1024)


def test_the_defaults_are_the_originals(translated):
    assert translated("--no-accel") == {
        **{"model": "resnet18", "dataset": "imagenet", "dataset.root": '"imagenet"', "device": "cpu"},
        **{"scheduler": "step", "scheduler.step_size": "30", "scheduler.gamma": "0.1", "epochs": "90"},
        **{"optimizer.lr": "0.1", "optimizer.momentum": "0.9", "optimizer.weight_decay": "0.0001"},
        **{"batch_size": "256", "workers": "4", "log_every": "10", "preset": "none"},
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-a vgg11 -j 0 -b 8 -p 5", {"model.name": "vgg11", "workers": "0", "batch_size": "8", "log_every": "5"}),
        ("--learning-rate=0.5 --wd 0 --seed 0", {"optimizer.lr": "0.5", "optimizer.weight_decay": "0.0", "seed": "0"}),
        ("--gpu 3 --dist-backend hccl --multiprocessing-distributed", {"device.index": "3", "devices": None}),
        ("--start-epoch 30", {"epochs": "90", "optimizer.lr": "0.1", "start_epoch": "30"}),
        ("--epochs 5 sparse=prune epochs=7", {"sparse": "prune", "epochs": "7", "device": None}),
    ],
)
def test_flags_become_settings(translated, flags, expected):
    settings = translated(*flags.split())
    assert {key: settings.get(key) for key in expected} == expected


def test_every_card_is_used_and_shares_the_batch_and_the_workers(translated, monkeypatch):
    monkeypatch.setattr("runner.hardware.ascend.is_installed", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    settings = translated("-j", "16")
    assert (settings["devices"], settings["workers"], settings["batch_size"]) == ("4", "4", "256")


def test_several_machines_go_through_torchrun_with_a_batch_for_each(script, monkeypatch):
    monkeypatch.setattr(imagenet, "_torchrun", lambda arguments: 0)
    run = completed(script("--no-accel", "--world-size", "2", "--rank", "1", "--dist-url", "tcp://127.0.0.1:23456"))
    command = printed_command(run)
    assert " ".join(command[:8]) == (
        "torchrun --nnodes=2 --node-rank=1 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port=23456 -m runner"
    )
    assert "batch_size=512" in command


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--evaluate", "--resume PATH or --pretrained"),
        ("--resume gone.pth.tar", "gone.pth.tar does not exist"),
        ("--dummy --start-epoch 90", "leaves nothing to train"),
        ("--dummy --start-epoch 1 dataset.image_size=8 sparse=lottery", "a run in stages"),
        ("--world-size 2", "needs --dist-url"),
        ("--arch resnet51 --dummy", "resnet50"),
        ("--arch resnet51 --pretrained", "resnet50"),
        ("nowhere", "nowhere"),
    ],
)
@pytest.mark.slow_after(3)
def test_mistakes_get_a_message_and_no_checkpoint(script, tmp_path, flags, words):
    run = script(*flags.split(), "--no-accel")
    assert run.code == 1
    assert words in run.output.partition("Error: ")[2]
    assert not list(tmp_path.rglob("checkpoint.pth.tar"))


@needs_simulation
@pytest.mark.slow
def test_gpu_0_means_the_npu_where_there_is_one(tree, tmp_path):
    simulation = Path(__file__).parent / "hardware" / "simulation"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [simulation, simulation.parents[2]]))}
    flags = ("--gpu", "0", "--epochs", "1", "-j", "0", "-a", "squeezenet1_1", "dataset.image_size=32")
    command = [sys.executable, "-m", "runner.imagenet", str(tree), *flags, "hydra.run.dir=run"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    run = completed(Run(result.returncode, result.stdout + result.stderr, tmp_path / "run"))
    assert run.summary["device"] == "npu"
    assert (tmp_path / "checkpoint.pth.tar").is_file()
