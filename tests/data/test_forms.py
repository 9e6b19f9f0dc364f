"""The same images give the same run, as folders, as ImageNet's tars, as shards and as parquet."""

import json
import random

import pytest

from runner.data.folders.imagenet import imagenet_ids
from tests.data.kit import SMALL, encoded, tar, texture, write, write_all
from tests.hardware.runs import completed
from tests.support import assert_same_tensors
from tests.training.test_resume import stop_at  # noqa: F401 (a fixture)

# Eleven, so that their numbers sort otherwise as text. So do the numbers in the files' names.
CLASSES = imagenet_ids()[:11]
TRAIN = [(f"{wnid}_{number}.JPEG", label) for label, wnid in enumerate(CLASSES) for number in (9, 10, 100)]
VAL = [(f"ILSVRC2012_val_{number + 1:08d}.JPEG", number) for number in range(11)]
JPEGS = {name: encoded(texture(20 + seed % 5, 24, seed), "JPEG") for seed, (name, _) in enumerate(TRAIN + VAL)}
SLOW = pytest.mark.slow
RUN = (*SMALL, "epochs=2", "batch_size=8", "dataset.val_fraction=0.3", "dataset.hold_mb=0")


def shuffled(samples):
    return random.Random(0).sample(samples, len(samples))


def folders(root, _):
    for split, samples in (("train", TRAIN), ("val", VAL)):
        write_all(root / split, {f"{CLASSES[label]}/{name}": JPEGS[name] for name, label in samples})
    return [f"dataset.root={root}"]


def original(root, _):
    inner = {
        f"{wnid}.tar": tar({name: JPEGS[name] for name, label in shuffled(TRAIN) if CLASSES[label] == wnid})
        for wnid in shuffled(CLASSES)
    }
    write(root / "ILSVRC2012_img_train.tar", tar(inner))
    write(root / "ILSVRC2012_img_val.tar", tar({name: JPEGS[name] for name, _ in shuffled(VAL)}))
    write(root / "LOC_val_solution.csv", "".join(f"{name[:-5]},{CLASSES[label]} 1 2 3 4\n" for name, label in VAL))
    return [f"dataset.root={root}"]


def shards(root, _):
    for split, samples in (("train", TRAIN), ("validation", VAL)):
        for number in range(3):
            members = {}
            for name, label in shuffled(samples)[number::3]:
                record = {"label": label, "filename": f"{CLASSES[label]}/{name}" if split == "train" else name}
                files = {"cls": str(label), "jpg": JPEGS[name], "json": json.dumps(record)}
                members |= {name.replace("JPEG", extension): content for extension, content in files.items()}
            write(root / f"imagenet1k-{split}-{number:04d}.tar", tar(members))
    return [f"dataset.root={root}"]


def parquet(root, datasets):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(CLASSES)))
    for split, samples in (("train", TRAIN), ("validation", VAL)):
        for number in range(2):
            rows = [
                {"image": {"bytes": JPEGS[name], "path": name.replace(".", f"_{CLASSES[label]}.")}, "label": label}
                for name, label in shuffled(samples)[number::2]
            ]
            datasets.Dataset.from_list(rows, features).to_parquet(root / f"data/{split}-0000{number}-of-00002.parquet")
    return ["dataset=huggingface", f"dataset.name={root}"]


def assert_same_run(run, expected):
    ours, theirs = run.checkpoint(), expected.checkpoint()
    assert_same_tensors(ours["state_dict"], theirs["state_dict"])
    assert (ours["classes"], ours["data"]) == (list(CLASSES), theirs["data"])
    for key in ("train_loss", "val_loss"):
        assert [row[key] for row in run.metrics] == [row[key] for row in expected.metrics]
    assert run.summary["test_loss"] == expected.summary["test_loss"]


@pytest.mark.parametrize("form", [pytest.param(original, marks=SLOW), shards, pytest.param(parquet, marks=SLOW)])
def test_a_stopped_run_in_workers_ends_as_an_unbroken_one_on_folders(run_cli, stop_at, tmp_path, request, form):  # noqa: F811
    expected = completed(run_cli(*RUN, *folders(tmp_path / "folders", None)))
    data = form(tmp_path / "packed", request.getfixturevalue("datasets") if form is parquet else None)
    stop_at(2)
    stopped = run_cli(*RUN, *data, "workers=1")
    assert stopped.summary["status"] == "interrupted", stopped.output
    assert_same_run(completed(run_cli(f"resume={stopped.folder}")), expected)
    scoring = ("mode=eval", f"weights={expected.folder}", "dataset.val_fraction=0")
    ours, theirs = (completed(run_cli(*scoring, *more)).summary for more in (data, ()))
    assert (ours["val_samples"], ours["val_loss"]) == (11, theirs["val_loss"])
