"""Folders through the real command line."""

import shutil

import pytest

from tests.data.kit import SMALL, class_folders, flat, tidy, write
from tests.support import TINY


def test_the_checkpoints_class_map_scores_a_part_of_the_validation_images(run_cli, tmp_path):
    root = tidy(tmp_path / "all", each=8)
    run = run_cli(*SMALL, f"dataset.root={root}", "epochs=4", "batch_size=12", "optimizer=adam", "optimizer.lr=0.01")
    assert run.summary["val_acc1"] == 100
    shutil.rmtree(root)
    class_folders(tmp_path / "few/val", "c", each=5)
    scored = run_cli(*SMALL, "mode=eval", f"weights={run.folder}", f"dataset.root={tmp_path / 'few'}")
    assert (scored.summary["val_acc1"], scored.summary["val_samples"]) == (100, 5)


@pytest.mark.parametrize("batch_size", [5, 64], ids=["last batch of one", "smaller than a batch"])
def test_two_classes_train_with_batchnorm_and_every_sample_counts(run_cli, tmp_path, batch_size):
    class_folders(tmp_path / "pets/train", "ab", each=3)
    class_folders(tmp_path / "pets/val", "ab", each=3)
    run = run_cli(*SMALL, f"dataset.root={tmp_path / 'pets'}", "epochs=1", f"batch_size={batch_size}")
    assert run.code == 0, run.output
    assert run.summary["val_samples"] == 6
    assert run.summary.get("val_acc5") is None
    assert list(run.checkpoint()["state_dict"].values())[-1].shape == (2,)


@pytest.mark.parametrize(
    "name",
    [
        "données [v2] (1)",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("数据集", "a,b=c", "it's {*}", "100% $x")),
    ],
)
def test_awkward_paths(run_cli, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    tidy(tmp_path / name)
    run = run_cli(*SMALL, f"dataset.root=~/{name}", "mode=plan")
    assert run.code == 0, run.output
    assert "6 images to train, 3 to validate" in run.output


def test_a_fault_in_the_data_is_a_message_before_any_step(run_cli, tmp_path):
    class_folders(tmp_path / "net/train")
    write(tmp_path / "net/val/ILSVRC2012_val_00000001.JPEG", flat(0))
    run = run_cli(*SMALL, "dataset=imagenet", f"dataset.root={tmp_path / 'net'}")
    assert run.code != 0
    assert "LOC_val_solution.csv" in run.output
    assert "Traceback" not in run.output
    assert not (run.folder / "checkpoint.pth.tar").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dataset.num_classes=1000000000", "at most 1000000"),
        ("dataset.train_samples=1000000000", "at most 100000000"),
        ("dataset.image_size=100000", "at most 8192"),
        ("dataset.image_size=[16,100000]", "at most 8192"),
        ("dataset.image_size=[16,16,3]", "a height and a width"),
        ("dataset.channels=100000", "at most 4096"),
        ("dataset.augment.padding=100000", "at most 1024"),
        ("workers=100000", "at most 4096"),
    ],
)
def test_an_absurd_value_is_refused_with_its_limit(run_cli, setting, message):
    run = run_cli(*TINY, setting)
    assert (run.code, message in run.output, "Traceback" in run.output) == (1, True, False), run.output


def test_a_batch_larger_than_memory_is_refused(run_cli, monkeypatch):
    monkeypatch.setattr("runner.run.build.physical_memory", lambda: 16 * 3 * 8 * 8 * 4 - 1)
    run = run_cli(*TINY)
    assert (run.code, "Lower dataset.image_size or batch_size" in run.output) == (1, True), run.output
