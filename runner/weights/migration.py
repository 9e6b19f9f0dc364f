"""Brings a file of an earlier format up to the present one, in memory. The file itself is left as it is."""

import json
from importlib import resources
from typing import Any

import yaml

from runner.utils.typed import filled

FORMAT_VERSION = 3

# A sweep's jobs are composed anew. By format, these are the recipes as they were, and the settings that came later.
FORMER_RECIPES = {
    1: {"cifar10_resnet18_fast": "cifar10_resnet18_fast_sgd"},
    2: {name: f"format_2/{name}" for name in ("cifar10_resnet18_fast", "imagenet_resnet50_fast")},
}
_LATER_SETTINGS = {
    1: {"full_share", "grow_heads", "keep_stem", "labels_from", "split_by", "pixels", "tf32"},
    2: {"refit", "reader_version", "decay_tokens"},
}

# The channels and side that format 1 meant where its config left them unset.
_FORMAT_1_IMAGES = {
    **dict.fromkeys(("sample", "mnist", "fashion_mnist"), (1, 28)),
    **dict.fromkeys(("cifar10", "cifar100", "synthetic"), (3, 32)),
    **dict.fromkeys(("folder", "imagenet"), (3, 224)),
}


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint, or of an export's metadata."""
    if content["format_version"] == 1 and isinstance(content.get("config"), dict):
        _upgrade_format_1(content)
    for key in ("config", "blueprint"):  # an export's blueprint has a `model` section too
        if content["format_version"] < 3 and isinstance(content.get(key), dict):
            content[key] = _with_values_used(content[key])
    if content["format_version"] < 3 and "progress" in content:
        content["progress"].pop("confusion", None)  # the result is scored anew when a run ends
    return content


def data_of_graph(about: dict[str, Any]) -> dict[str, Any] | None:
    """Before format 3, an ONNX file told of its inputs only what model.json does."""
    if not {"channels", "image_size", "resize"} <= about.keys():
        return None
    size, resize = ([it, it] if isinstance(it, int) else it for it in (about["image_size"], about["resize"]))
    return about | {"input_shape": [about["channels"], *size], "resize": resize[0]}


def job_of_format(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """What a sweep's job, composed today, would have been in that format."""
    later = set().union(*(keys for since, keys in _LATER_SETTINGS.items() if since >= version))
    built_in = {group: it for group, it in config.items() if isinstance(it, dict) and "_target_" not in it}
    known = {group: {key: it[key] for key in it if key not in later} for group, it in built_in.items()}
    return _with_values_used(config | known | {"preset": "none"})


def _with_values_used(config: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, a config could leave a setting out. format_2.yaml has what its run then used."""
    table = yaml.safe_load(resources.files(__package__).joinpath("format_2.yaml").read_bytes())
    defaults: dict[str, Any] = {}
    for group, by_kinds in table.items():
        kind = "_target_" if "_target_" in (section := config.get(group, {})) else section.get("kind")
        for kinds, values in by_kinds.items():
            if kind in kinds.split():
                defaults[group] = defaults.get(group, {}) | values
    return filled(config, defaults)


def _upgrade_format_1(content: dict[str, Any]) -> None:
    config = content["config"] = {"task": {"kind": "classification"}, "logger": {"kind": "none"}} | content["config"]
    content["data"] = _data_of_format_1(config.get("dataset", {}))
    if "progress" in content:
        _upgrade_run_of_format_1(content)
    if "seed" in config and "val_fraction" in config.get("dataset", {}):
        # It has no list of what was held out, only the settings that drew it.
        split: dict[str, Any] = {"seed": int(config["seed"]), "fraction": float(config["dataset"]["val_fraction"])}
        split |= {"after_weights": bool(config.get("weights")), "train_samples": content.get("train_samples")}
        content["data"] = (content["data"] or {}) | {"split": split}


def _data_of_format_1(dataset: dict[str, Any]) -> dict[str, Any] | None:
    """None for a user's own dataset, whose shape only its samples show."""
    if "_target_" in dataset or dataset.get("kind") not in _FORMAT_1_IMAGES:
        return None
    channels, side = _FORMAT_1_IMAGES[dataset["kind"]]
    channels, side = int(dataset["channels"] or channels), int(dataset["image_size"] or side)
    resize = int(dataset["resize"] or (side * 8 // 7 if dataset["augment"]["crop"] == "resized" else side))
    data = {"input_shape": [channels, side, side], "resize": resize, "interpolation": dataset["interpolation"]}
    for key in ("mean", "std"):
        values = dataset[key] if isinstance(dataset[key], list) else [dataset[key]]
        data[key] = [float(value) for value in values] * (channels // len(values))
    return data


def _upgrade_run_of_format_1(content: dict[str, Any]) -> None:
    progress, optimizer = content["progress"], content["optimizer"]
    tally = progress["tally"]
    tally["figures"] = {key: tally.pop(key) for key in ("val_acc1_before_change", "val_acc1_after_change")}
    best, rows = progress.pop("best_acc1"), progress["history"]
    best_row: dict[str, Any] = next(
        (row for row in rows if (row["val_acc1"], row["stage"]) == (best, progress["stage"])), {}
    )
    progress |= {"best": best, "best_row": best_row, "history": json.dumps(rows)}
    progress["tests"] = {stage: {"test_acc1": score} for stage, score in progress.pop("test_acc1").items()}
    if (crop := content["config"]["dataset"].get("train_size")) and content["data"]:
        # Format 1 scaled a stage's training images by train_size as well.
        for stage in content["stages"]:
            if side := stage["image_size"]:
                stage |= {"scored_size": side, "image_size": round(side * crop / content["data"]["input_shape"][1])}
    # Of what an optimizer keeps in its groups, only a count of steps can be told from its settings.
    optimizer["group_state"] = {
        name: {"step": group["step"]}
        for name, group in zip(("*", "* undecayed"), optimizer["param_groups"], strict=False)
        if "step" in group
    }
