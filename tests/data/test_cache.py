"""The index and the decoded pixels are reused, and never when stale."""

import os
import shutil

import pytest

from tests.data.kit import as_bytes, checked_labels, epoch, flat, held_out, load, tidy, write


def age(root):
    for path in (root, *root.rglob("*")):
        os.utime(path, (10**9, 10**9))


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A dataset that has been read once."""
    monkeypatch.setenv("RUNNER_CACHE_DIR", str(tmp_path / "cache"))
    age(root := tidy(tmp_path / "root"))
    load(root)
    return root


def test_a_second_start_neither_lists_nor_decodes(root, monkeypatch):
    monkeypatch.delattr("runner.data.folders.files._decode")
    monkeypatch.delattr("runner.data.folders.listing._scan")
    assert sorted(checked_labels(epoch(load(root)))) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda train: write(train / "b/new.png", flat(100)), [0, 0, 1, 1, 1, 2, 2]),
        (lambda train: write(train / "b/deeper/new.png", flat(100)), [0, 0, 1, 1, 1, 2, 2]),
        (lambda train: (train / "c/0.png").unlink(), [0, 0, 1, 1, 2]),
        (lambda train: (train / "a/0.png").rename(train / "c/9.png"), [0, 1, 1, 2, 2, 2]),
        (lambda train: shutil.copytree(train / "a", train / "d"), [0, 0, 1, 1, 2, 2, 3, 3]),
    ],
)
@pytest.mark.parametrize("times_restored", [False, True])
def test_a_changed_tree_is_noticed(root, change, expected, times_restored):
    change(root / "train")
    if times_restored:
        age(root)
    assert sorted(epoch(load(root))[1].tolist()) == expected


def test_an_image_rewritten_in_place_is_decoded_again(root):
    write(root / "val/a/0.png", flat(7))
    assert as_bytes(held_out(load(root))[0])[:, 0, 0, 0].tolist() == [7, 100, 200]


def test_a_damaged_cache_is_rebuilt(root, tmp_path):
    entries = list((tmp_path / "cache").glob("*.safetensors"))
    assert len(entries) == 6  # the list, the pixels and the fingerprints of each split
    for path in entries:
        path.write_bytes(path.read_bytes()[:-9])
    assert checked_labels(held_out(load(root))) == [0, 1, 2]


def test_nothing_is_written_to_the_dataset(tmp_path):
    paths = [root := tidy(tmp_path / "root"), *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_ctime_ns for path in paths]
    assert checked_labels(held_out(load(root, skip_unreadable=True))) == [0, 1, 2]
    assert [path.stat().st_ctime_ns for path in paths] == before


def test_an_unwritable_cache_is_only_a_warning(root, tmp_path, monkeypatch, notices):
    monkeypatch.setenv("RUNNER_CACHE_DIR", str(write(tmp_path / "file", "") / "cache"))
    assert checked_labels(held_out(load(root))) == [0, 1, 2]
    assert any("Set RUNNER_CACHE_DIR" in line for line in notices)
