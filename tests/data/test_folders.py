"""Class folders as people have them."""

import os
import shutil

import pytest

from runner.data.catalog import open_data
from runner.data.options import HuggingFaceOptions
from runner.errors import UserError
from tests.data.kit import checked_labels, class_folders, epoch, flat, held_out, load, opened, tidy, write


def assert_reads_as_tidy(root):
    data = load(root)
    assert data.info.classes == ("a", "b", "c")
    assert sorted(checked_labels(epoch(data))) == [0, 0, 1, 1, 2, 2]
    assert checked_labels(held_out(data)) == [0, 1, 2]


def test_litter_is_ignored_and_shifts_no_label(tmp_path):
    tidy(tmp_path)
    for folder in ("", "train", "train/a", "val", "val/b"):
        for name in (".ipynb_checkpoints/0-checkpoint.png", "__MACOSX/a/0.png", "@eaDir/0.png/thumb.jpg"):
            write(tmp_path / folder / name, flat(255))
        for name in (".DS_Store", "._a.jpg", "notes.txt", "Thumbs.db", "desktop.ini", "0.png:Zone.Identifier"):
            write(tmp_path / folder / name, b"\0\5\x16\7")
    assert_reads_as_tidy(tmp_path)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Train", "Valid"),
        ("TRAINING", "VALIDATION"),
        ("train", "Test"),
        ("training_set", "test_set"),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("unpacked/pets/train", "unpacked/pets/val"),
        ("train/images", "val/images"),
    ],
)
def test_splits_are_found_under_their_usual_names(tmp_path, train, val):
    class_folders(tmp_path / train)
    class_folders(tmp_path / val, each=1)
    assert_reads_as_tidy(tmp_path)


def test_val_is_preferred_to_test(tmp_path):
    class_folders(tidy(tmp_path) / "test", each=3)
    assert_reads_as_tidy(tmp_path)


def test_two_validation_folders_are_ambiguous(tmp_path):
    class_folders(tidy(tmp_path) / "validation")
    with pytest.raises(UserError, match="more than one val folder: val, validation"):
        load(tmp_path)


@pytest.mark.parametrize("empty_folder", [False, True])
def test_a_class_missing_from_val_shifts_no_label(tmp_path, empty_folder):
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "val", "ac", each=1)
    if empty_folder:
        (tmp_path / "val/b").mkdir()
    assert checked_labels(held_out(load(tmp_path))) == [0, 2]


def test_a_val_class_unknown_to_train_is_named(tmp_path):
    write(tidy(tmp_path) / "val/zebra/0.png", flat(0))
    with pytest.raises(UserError, match="'zebra' is not one of the 3 training classes"):
        load(tmp_path)


def test_class_names_match_across_letter_case_and_unicode_forms(tmp_path):
    class_folders(tmp_path / "train", names := ("Bee", "caf\u00e9"), order=names)
    class_folders(tmp_path / "val", names := ("bee", "cafe\u0301"), each=1, order=names)
    assert checked_labels(held_out(load(tmp_path))) == [0, 1]


@pytest.mark.parametrize("names", ["abc", ("bus", "car", "train"), ("flask", "test", "test_tube")])
def test_without_a_split_a_fixed_part_of_each_class_is_held_out(tmp_path, notices, names):
    for label, name in enumerate(names):
        for number in range(10):
            write(tmp_path / name / f"{number}.png", flat(100 * label + number))
    data = load(tmp_path)
    assert data.info.classes == tuple(names)
    assert any("3 of its 30 images are held out" in line for line in notices)
    val, train = held_out(data), epoch(data)
    assert checked_labels(val) == [0, 1, 2]
    assert len({*val[0][:, 0, 0, 0].tolist(), *train[0][:, 0, 0, 0].tolist()}) == 30
    assert held_out(load(tmp_path, seed=5, classes=data.info.classes, train=False))[0].equal(val[0])


def test_val_fraction_sets_the_own_split_aside_as_test(tmp_path):
    data = load(tidy(tmp_path, each=4), val_fraction=0.25)
    assert (data.info.train_samples, data.info.val_samples, data.info.test_samples) == (9, 3, 3)
    assert checked_labels(held_out(data)) == checked_labels(held_out(data, "test")) == [0, 1, 2]


def test_nested_and_linked_folders_are_followed_once(tmp_path):
    root = tidy(tmp_path / "root")
    (root / "train/a/more").mkdir()
    (root / "train/a/0.png").rename(root / "train/a/more/0.png")
    (root / "train/a/more/loop").symlink_to(root / "train/a")
    shutil.move(root / "train/b", tmp_path / "elsewhere")
    (root / "train/b").symlink_to(tmp_path / "elsewhere")
    assert_reads_as_tidy(root)


def test_a_file_name_that_is_not_utf8(tmp_path):
    try:
        (tidy(tmp_path) / "train/a/0.png").rename(tmp_path / "train/a" / os.fsdecode(b"caf\xe9.png"))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    assert_reads_as_tidy(tmp_path)


@pytest.mark.parametrize(
    ("stray", "notice"),
    [
        ("train/preview.png", "Ignoring 1 image(s) outside the class folders"),
        ("val/preview.png", "Ignoring 1 image(s) outside the class folders"),
        ("train/a/IMG_1.DNG", "IMG_1.DNG: the format is not supported"),
        ("test/a/0.png", "are not used: 1 in "),
        ("preview.png", "are not used: 1 in "),
        ("train/aa/notes.txt", "without images are not classes: aa"),
    ],
)
def test_what_is_left_out_is_announced(tmp_path, notices, stray, notice):
    write(tidy(tmp_path) / stray, flat(0))
    assert_reads_as_tidy(tmp_path)
    assert any(notice in line for line in notices)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (["notes.txt"], "holds no images"),
        (["0.png"], "no labelled images.* a folder for each class"),
        (["train/a/0.png", "val/a/0.png"], "only the class a"),
        (["train/n01.tar", "val/a/0.png"], r"n01\.tar is cut short, damaged or not a tar"),
        (["images.zip"], "Unpack the archives"),
        (["val/a/0.png", "val/b/0.png"], "no train folder"),
        (["train/a/0.png", "train/b/0.png", "val/notes.txt"], "val holds no images"),
    ],
)
def test_unusable_layouts_name_their_cause(tmp_path, files, message):
    for name in files:
        write(tmp_path / "root" / name, flat(0))
    with pytest.raises(UserError, match=message):
        load(tmp_path / "root")


@pytest.mark.parametrize("root", ["", "val"])
def test_a_known_class_map_needs_only_the_validation_images(tmp_path, root):
    class_folders(tmp_path / "val", "c")
    assert checked_labels(held_out(load(tmp_path / root, classes=("a", "b", "c"), train=False))) == [2, 2]


def test_training_on_other_classes_than_the_checkpoint_is_refused(tmp_path):
    with pytest.raises(UserError, match="has c and lacks d"):
        load(tidy(tmp_path), classes=("a", "b", "d"))


def test_numbered_folders_are_ordered_by_number(tmp_path):
    names = ("1", "2", "10")
    data = load(class_folders(tmp_path, names, each=10, order=names))
    assert (data.info.classes, checked_labels(held_out(data))) == (names, [0, 2, 1])


@pytest.mark.parametrize("link", ["train/d", "train/a/more", "val"])
def test_a_link_to_a_missing_disk_is_named_and_found_when_it_comes(tmp_path, notices, link):
    root = class_folders(tmp_path / "root/train").parent
    (root / link).symlink_to(tmp_path / "disk/photos")
    for folder in ("", "a", "b", "c"):
        os.utime(root / "train" / folder, (10**9, 10**9))  # so that the list is cached
    info = load(root).info
    assert info.train_samples + info.val_samples == 6
    assert any("lead nowhere" in line and link.removeprefix("train/") in line for line in notices)
    class_folders(tmp_path / "disk/photos")
    info = load(root).info
    assert info.train_samples + info.val_samples == 12


@pytest.mark.parametrize(
    "names", [("a/x_training_1", "a/2", "b/x_training_3", "b/4"), ("flask/1", "flask/2", "test_tube/3", "test_tube/4")]
)
def test_huggingface_reads_every_image_of_plain_folders(tmp_path, names):
    for number, name in enumerate(names):
        write(tmp_path / f"{name}.png", flat(number))
    ours = open_data(HuggingFaceOptions(name=str(tmp_path), image_size=8), seed=0, workers=0)
    assert ours.info.train_samples + ours.info.val_samples == 4
    assert ours.info == opened(tmp_path).info and epoch(ours)[0].equal(epoch(opened(tmp_path))[0])
