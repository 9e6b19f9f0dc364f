"""Stored work keeps the settings that it began with, whatever today's defaults are."""

import json

import pytest
import torch
import yaml

from runner.config.load import load_config
from runner.weights.migration import upgraded
from tests.hardware.runs import completed, interrupted, stopping_at
from tests.released.kit import summary_of, table
from tests.support import TINY, printed_values


def sweep_of_format_1(folder, *overrides):
    """As it is left when its first job was stopped at once."""
    (folder / "00_seed=0" / ".hydra").mkdir(parents=True)
    (folder / "00_seed=0" / ".hydra" / "overrides.yaml").write_text(yaml.safe_dump([*overrides, "seed=0"]))
    command = {"flags": ["-m"], "overrides": [*overrides, "seed=0,1"], "cwd": str(folder)}
    (folder / "sweep.json").write_text(json.dumps(command))
    return folder


@pytest.mark.slow
def test_jobs_that_had_not_begun_get_the_former_schedule_however_often_the_sweep_stops(run_cli, tmp_path):
    folder = sweep_of_format_1(
        tmp_path / "sweep",
        *(it for it in TINY if not it.startswith(("epochs", "model"))),
        "model=lenet300",
        "sparse=width",
        "epochs=5",
    )
    with stopping_at(2):
        assert run_cli(f"resume={folder}").code == 130
    assert run_cli(f"resume={folder}").code == 0
    stages = [[stage["epochs"] for stage in summary_of(job)["stages"]] for job in folder.glob("0*")]
    assert stages == [[1, 3, 1]] * 2  # 25%, 55% and 20%


def test_they_get_no_preset(run_cli, tmp_path):
    small = (it for it in TINY if not it.startswith(("preset", "model", "batch_size", "epochs")))
    folder = sweep_of_format_1(tmp_path / "sweep", *small, "steps=1")
    assert run_cli(f"resume={folder}").code == 0
    config = yaml.safe_load((folder / "01_seed=1" / ".hydra" / "config.yaml").read_bytes())
    assert (config["model"]["kind"], config["optimizer"]["kind"], config["batch_size"]) == ("convnet", "sgd", 64)


def test_they_get_a_recipe_as_it_was(run_cli, tmp_path):
    no_data = (f"dataset.root={tmp_path}/none", "dataset.download=false")
    folder = sweep_of_format_1(tmp_path / "sweep", "recipe=cifar10_resnet18_fast", *no_data)
    run_cli(f"resume={folder}")
    config = yaml.safe_load((folder / "01_seed=1" / ".hydra" / "config.yaml").read_bytes())
    assert (config["optimizer"]["kind"], config["optimizer"]["lr"], config["epochs"]) == ("sgd", 0.2, 10)
    assert config["sparse"]["widths"] == [0.75, 1]


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("cifar10_resnet18_fast", "last_epoch_share", 0.05),
        ("imagenet_resnet50_fast", "epochs_each_stage", [48, 34, -1]),
    ],
)
def test_a_sweep_of_format_2_keeps_its_recipe_too(run_cli, tmp_path, recipe, key, value):
    no_data = (f"dataset.root={tmp_path}/none", "dataset.download=false")
    folder = sweep_of_format_1(tmp_path / "sweep", f"recipe={recipe}", *no_data)
    command = json.loads((folder / "sweep.json").read_text())
    (folder / "sweep.json").write_text(json.dumps(command | {"format_version": 2}))
    run_cli(f"resume={folder}")
    assert yaml.safe_load((folder / "01_seed=1" / ".hydra" / "config.yaml").read_bytes())["sparse"][key] == value


@pytest.mark.parametrize(
    ("group", "text", "required"),
    [
        ("dataset", "label_column: species\npixels: 12", {"label_column": "species", "pixels": 12}),
        ("dataset", "defaults: [imagenet]", {}),
        ("sparse", "defaults: [width]", {}),
    ],
)
def test_a_users_class_is_owed_its_own_arguments_and_no_newer_ones(run_cli, tmp_path, group, text, required):
    (tmp_path / "mine" / group).mkdir(parents=True)
    (tmp_path / "mine" / group / "own.yaml").write_text(f"{text}\n_target_: mine.Own\n")
    printed = run_cli("--cfg", "job", "--config-dir", tmp_path / "mine", f"{group}=own").output
    own = load_config(printed_values(printed)).user_classes[group]
    assert {key: value for key, value in own.arguments.items() if key not in own.optional} == required


def test_a_stage_keeps_both_sizes_that_format_1_gave_it_beside_a_train_size(run_cli):
    sizes = (
        "model=convnet",
        "model.width=8",
        "dataset.image_size=28",
        "dataset.train_size=14",
        "sparse=compound",
        "epochs=4",
    )
    with stopping_at(1):
        run = interrupted(run_cli(*TINY, *sizes, "sparse.image_sizes=[8,14]", "sparse.epochs_each_stage=[2,2]"), 1)
    old = run.checkpoint() | {"format_version": 1}
    old["progress"] |= {"best_acc1": old["progress"].pop("best"), "test_acc1": old["progress"].pop("tests")}
    old["progress"]["history"] = []
    del old["progress"]["tally"]["figures"]
    old["progress"]["tally"] |= {"val_acc1_before_change": None, "val_acc1_after_change": None}
    torch.save(old, run.folder / "checkpoint.pth.tar")
    completed(run_cli(f"resume={run.folder}"))
    # It trained on 8 * 14 / 28 pixels, and was scored on 8.
    assert [row["image_size"] for row in table(run.folder / "metrics.csv")] == ["4", "4", "14", "14"]
    assert torch.load(run.folder / "stage_0.pth.tar")["image_size"] == 8


def test_a_stored_config_gains_the_values_that_its_run_used():
    config = {"optimizer": {"kind": "adamw", "lr": 0.5}, "sparse": {"kind": "depth"}, "dataset": {"kind": "folder"}}
    config |= {"model": {"_target_": "mine.Net", "kind": "convnet"}}
    migrated = upgraded({"format_version": 2, "config": config})["config"]
    assert (migrated["optimizer"]["lr"], migrated["optimizer"]["weight_decay"]) == (0.5, 0)
    assert (migrated["sparse"]["full_share"], migrated["sparse"]["keep_stem"]) == (None, False)
    assert (migrated["dataset"]["split_by"], migrated["dataset"]["pixels"]) == ("position", "stored")
    assert migrated["model"] == config["model"]  # a user's class gets no arguments that it did not have


def test_a_new_run_stores_every_setting_that_its_yaml_left_out(run_cli, tmp_path):
    (tmp_path / "mine" / "optimizer").mkdir(parents=True)
    (tmp_path / "mine" / "optimizer" / "own.yaml").write_text("kind: adamw\n")
    bare, built_in = (
        run_cli("--config-dir", tmp_path / "mine", *TINY, "epochs=1", f"optimizer={name}") for name in ("own", "adamw")
    )
    assert bare.checkpoint()["config"]["optimizer"] == built_in.checkpoint()["config"]["optimizer"]
    assert bare.checkpoint()["config"]["optimizer"]["weight_decay"] == 0.01
