"""Tar files, read in place."""

import gzip
import io
import json
import multiprocessing
import os
import pickle
import random
import tarfile

import numpy as np
import pytest

from runner.data.folders.imagenet import imagenet_ids
from runner.data.folders.reader import read_folders
from runner.data.folders.tars import TarListing
from runner.data.images import DataRequest
from runner.data.options import DatasetOptions
from runner.errors import UserError
from tests.data.kit import (
    WNIDS,
    as_bytes,
    checked_labels,
    class_folders,
    encoded,
    epoch,
    flat,
    held_out,
    opened,
    tar,
    tidy,
    write,
    write_all,
)
from tests.data.test_labels import IDS, LABELS, SOURCES
from tests.data.test_pixels import UPRIGHT, deep_colour, tagged

PICTURES = [flat(100 * label) for label in range(3)]
TREE = {f"{name}/{number}.png": PICTURES[label] for label, name in enumerate("abc") for number in range(2)}
LONG = "é" + "x" * 120


def shard(labels=(2, 0, 1, 1, 0, 2), names="012", key="{}", extension="cls", **more):
    members = []
    for number, label in enumerate(labels):
        members += [(f"{key.format(number)}.png", PICTURES[label]), (f"{key.format(number)}.{extension}", names[label])]
    return tar(members, **more)


def both(content, train="train-000.tar", val="val-000.tar"):
    return {train: content, val: content}


def of_class(name, prefix=""):
    return tar({prefix + path[2:]: content for path, content in TREE.items() if path[0] == name})


def corpus(root, workers=0, kind="folder"):
    return read_folders(root, DataRequest(DatasetOptions(kind, hold_mb=0), workers=workers))


NAMED = shard(names="abc")
LITTER = {"a/._0.png": b"\0\5", "._a": b"", "__MACOSX/a/0.png": b"", ".ipynb_checkpoints/0.png": flat(0), "x.txt": ""}
RECORDS = [json.dumps({"label": name, "other": 7}) for name in "abc"]
FORMS = {
    "class names": both(NAMED),
    "names as Windows saves them": both(shard(names=["a\r\n", "\ufeffb", "c\r\n".encode("utf-16")])),
    "a list of names": {**both(shard(), "train/0.tar", "test/0.tar"), "classnames.txt": "a\r\nb\r\nc\r\n\r\n"},
    "numbers beside folders": {
        "train.tar": tar({**TREE, **{path[:-3] + "cls": str("abc".index(path[0])) for path in TREE}}),
        "val.tar": shard(),
    },
    "labels in JSON": both(shard(names=RECORDS, extension="json")),
    "in split folders": both(NAMED, "Train/shard-000.tar", "valid/shard-000.tar"),
    "in a wrapping folder": both(NAMED, "wds/data/x-train-00000-of-00001.tar", "wds/data/x-test-00000-of-00001.tar"),
    "keys with ./ and dots": both(shard(names="abc", key="./v1.0/img.{}")),
    "WebDataset's keys": both(
        tar(
            (f"part{number % 2}/{number}.{extension}", content)
            for number, label in enumerate([2, 0, 1, 1, 0, 2])
            for extension, content in (("rgb.png", PICTURES[label]), ("cls", "abc"[label]), ("meta.json", "{}"))
        )
    ),
    "one key for all": both(shard(names="abc", key="sample")),
    "pax names": both(shard(names="abc", key=LONG + "{}")),
    "GNU names": both(shard(names="abc", key=LONG + "{}", form=tarfile.GNU_FORMAT)),
    "class folders inside": both(tar(TREE | LITTER)),
    "wrapped class folders": both(tar({f"./home/me/train/{path}": content for path, content in TREE.items()})),
    "a file appended again": both(tar([("a/0.png", PICTURES[2]), *TREE.items()])),
    "a tar for each class": {f"{split}/{name}.tar": of_class(name) for split in ("train", "val") for name in "abc"},
    "nested, with folders": both(tar({f"all/{name}.tar": of_class(name, f"{name}/") for name in "abc"})),
    "a plain tar named .gz": both(NAMED, "train.tar.gz", "val.tgz"),
    "beside the compressed copy": {**both(NAMED), "train-000.tar.gz": gzip.compress(NAMED), "._train-000.tar": ""},
    "unpacked val": {"train.tar": NAMED, **{f"val/{path}": content for path, content in TREE.items()}},
    "unpacked train": {"val/0.tar": shard(), **{f"train/{path}": content for path, content in TREE.items()}},
    "tables": {
        **both(tar({path.replace("/", ""): content for path, content in TREE.items()})),
        **both("".join(f"{path.replace('/', '')},{path[0]}\n" for path in TREE), "train.csv", "val.csv"),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_right_labels(tmp_path, form):
    data = opened(write_all(tmp_path, FORMS[form]), hold_mb=0)
    assert data.info.classes == ("a", "b", "c")
    assert sorted(checked_labels(epoch(data))) == checked_labels(held_out(data)) == [0, 0, 1, 1, 2, 2]
    assert checked_labels(held_out(opened(tmp_path, train=False, classes=("a", "b", "c")))) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("source", SOURCES)
def test_imagenets_downloads_with_each_source_of_labels(tmp_path, source):
    inner = {f"{wnid}.tar": tar({f"{wnid}_1.JPEG": PICTURES[label]}) for label, wnid in enumerate(WNIDS)}
    val = tar({f"{image}.JPEG": PICTURES[label] for image, label in reversed(list(zip(IDS, LABELS, strict=True)))})
    others = ("img_train_t3.tar", "img_test_v10102019.tar", "bbox_train_v2.tar.gz", "bbox_val_v3.tgz")
    write_all(tmp_path, {f"ILSVRC2012_{name}": "never opened" for name in others})
    write_all(tmp_path, {"ILSVRC2012_img_train.tar": tar(inner), "ILSVRC2012_img_val.tar": val})
    with pytest.raises(UserError, match=r"Put LOC_val_solution\.csv or ILSVRC2012_devkit_t12\.tar\.gz in"):
        opened(tmp_path, "imagenet")
    data = opened(write_all(tmp_path, SOURCES[source]), "imagenet")
    assert (data.info.classes, sorted(checked_labels(epoch(data)))) == (WNIDS, [0, 1, 2])
    assert checked_labels(held_out(data)) == LABELS
    assert checked_labels(held_out(opened(tmp_path / "ILSVRC2012_img_val.tar", "imagenet", train=False))) == LABELS


def test_numbers_sort_by_value_and_a_split_may_lack_some(tmp_path):
    write_all(tmp_path, {"train.tar": shard(names=["2", "9", "10"]), "val.tar": shard([2], ["2", "9", "10"])})
    data = opened(tmp_path)
    assert (data.info.classes, checked_labels(held_out(data))) == (("2", "9", "10"), [2])


@pytest.mark.parametrize("names", [("01", "02", "10"), ("0101", "101", "0102")])
def test_codes_keep_their_leading_zeros(tmp_path, names):
    data = opened(write_all(tmp_path, both(shard(names=names))))
    assert (data.info.classes, checked_labels(held_out(data))) == (names, [0, 0, 1, 1, 2, 2])


def test_imagenets_numbers_are_its_wordnet_ids(tmp_path):
    members = {f"{at}.{kind}": content for at in range(1000) for kind, content in (("png", ""), ("cls", str(at)))}
    write(tmp_path / "train.tar", tar(members, tarfile.USTAR_FORMAT))
    write(tmp_path / "val.tar", shard([2, 1], ["0", "10", "999"]))
    index = TarListing([tmp_path / "train.tar"], [], DataRequest(DatasetOptions("imagenet")))
    assert tuple(index.classes) == imagenet_ids() and index.path(10).endswith("train.tar/10.png")
    write(tmp_path / "train.tar", "scoring needs no index of these")
    assert held_out(opened(tmp_path, "imagenet", train=False, classes=imagenet_ids()))[1].tolist() == [10, 999]


@pytest.mark.parametrize(
    "test", [{"test.tar": tar({"1.png": flat(0)})}, {"test/1.png": flat(0)}], ids=["tar", "folder"]
)
def test_beside_unlabelled_test_images_scoring_reads_the_part_that_training_held_out(tmp_path, test):
    write_all(tmp_path, {"train.tar": NAMED, **test})
    scored = opened(tmp_path, train=False, classes=("a", "b", "c"))
    assert checked_labels(held_out(scored)) == checked_labels(held_out(opened(tmp_path)))


def test_another_field_can_label(tmp_path, notices):
    records = [json.dumps({"label": 0, "kind": name}) for name in "abc"]
    write_all(tmp_path, both(shard(names=records, extension="json")))
    assert checked_labels(held_out(opened(tmp_path, label_column="kind"))) == [0, 0, 1, 1, 2, 2]
    with pytest.raises(UserError, match="Did you mean kind"):
        opened(tmp_path, label_column="kinds")
    assert not any("has no effect" in line for line in notices)
    opened(write_all(tmp_path, both(tar(TREE))), label_column="kind")
    assert any("label_column has no effect" in line for line in notices)


@pytest.mark.parametrize("seed", range(5))
def test_any_tree_keeps_its_order_and_keys_however_it_is_dealt_into_tars(tmp_path, seed):
    chance = random.Random(seed)
    words = ["a", "a b", "a-b", "a.b", "B", "é", "10", "9"]
    tree = {"/".join(chance.choices(words, k=chance.randint(2, 4))) + ".png": flat(level) for level in range(40)}
    dealt = chance.sample(list(tree.items()), len(tree))
    write_all(tmp_path / "tars", {f"part-{number}.tar": tar(dealt[number::3]) for number in range(3)})
    ours, theirs = corpus(tmp_path / "tars", workers=seed % 3), corpus(write_all(tmp_path / "tree", tree))
    assert ours.classes == theirs.classes
    assert list(ours.train.listing.paths) == list(theirs.train.listing.paths)
    for part in (lambda images: images.keys, lambda images: images.labels, lambda images: images.fingerprints()):
        assert np.array_equal(part(ours.train), part(theirs.train))


def test_unpacked_images_go_before_tars(tmp_path, notices):
    write_all(tidy(tmp_path / "both"), both("never opened"))
    write_all(class_folders(tmp_path / "unsplit"), both("never opened"))
    write_all(class_folders(tmp_path / "half/train").parent, both("never opened"))
    sizes = [opened(tmp_path / name).info for name in ("both", "unsplit", "half")]
    assert [info.train_samples + info.val_samples for info in sizes] == [9, 6, 6]
    assert any("val-000.tar is not read beside unpacked images" in line for line in notices)


def test_links_are_followed_inside_the_tar(tmp_path):
    def with_link(kind, target):
        file = io.BytesIO(tar(TREE))
        with tarfile.open(fileobj=file, mode="a") as packed:
            link = tarfile.TarInfo("b/link.png")
            link.type, link.linkname = kind, target
            packed.addfile(link)
        return opened(write_all(tmp_path, both(file.getvalue())))

    for kind, target in ((tarfile.LNKTYPE, "./b/0.png"), (tarfile.SYMTYPE, "../b/1.png")):
        assert checked_labels(held_out(with_link(kind, target))) == [0, 0, 1, 1, 1, 2, 2]
    with pytest.raises(UserError, match=r"b/link\.png is a link .* --dereference"):
        with_link(tarfile.SYMTYPE, "elsewhere.png")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.tar.gz": gzip.compress(NAMED)}, r"train\.tar\.gz is compressed.* gunzip"),
        ({"train.tar": NAMED, "val.tar": gzip.compress(NAMED)}, r"val\.tar is compressed"),
        ({"train.tar": tar({"a.tar.gz": gzip.compress(NAMED)})}, r"train\.tar/a\.tar\.gz is compressed"),
        ({"train.tar": tar({"a.tar": NAMED[:2048]})}, r"train\.tar/a\.tar is cut short"),
        ({"train.tar": ""}, "cut short"),
        ({"train.tar": NAMED + NAMED}, "breaks off at byte"),
        ({"train.tar": NAMED[:4096] + bytes(2**21)}, "breaks off at byte 4,096"),
        ({"train.tar": NAMED[:4096] + b"?" + NAMED[4097:]}, "breaks off at byte 4,096"),
        ({"train.tar": tar({"notes.txt": ""})}, "holds no images"),
        (
            {f"{number}.tar": tar({"1.png": flat(0), "1.txt": "A cat"}) for number in (0, 1)},
            r"no labelled images.* a \.cls file",
        ),
        ({"train.tar": shard([1, 1], "abc")}, "only the class b"),
        ({"train.tar": shard([0, 1]), "val.tar": shard([2])}, "'2' is not one of the 2 training classes"),
        ({"train.tar": shard(), "classnames.txt": "a\nb\n"}, "class number 2, but its list"),
        ({"train.tar": shard(names=["a\nb"] * 3)}, r"0\.cls has 2 lines"),
        ({"train.tar": shard(names=['{"label": [1, 2]}'] * 3, extension="json")}, "several classes"),
        ({"train.tar": shard(names="{{{", extension="json")}, r"0\.json is not valid JSON"),
        ({"train.tar": tar({"k.rgb.png": "", "k.depth.png": "", "k.cls": "0"})}, "k.depth.png for one label"),
        ({"train.tar": tar({"k.a.png": "", "k.b.png": "", "k.json": RECORDS[0]})}, "k.b.png for one label"),
        ({"all.tar": tar({f"seg_{split}/a/0.png": flat(0) for split in ("train", "test")})}, "both training and held"),
        ({"val-0.tar": NAMED}, "no images to train on"),
        ({"x-train-0.tar": NAMED, "y-train-0.tar": NAMED}, "more than one set of train tars: x-train-0.tar, y-"),
        ({"all.tar": tar({f"x/{split}/a/0.png": flat(0) for split in ("train", "val")})}, "both training and held"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_tars_name_their_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        opened(write_all(tmp_path, files))


def test_a_tar_cut_anywhere_is_refused(tmp_path):
    for size in range(0, 12 * 1024 + 512, 256):
        with pytest.raises(UserError, match="cut short"):
            opened(write(tmp_path / "train.tar", NAMED[:size]))


INFO = json.dumps({"splits": {"train": {"filenames": ["train-0.tar", "train-1.tar"]}}})


@pytest.mark.parametrize(
    ("files", "notice"),
    [
        ({"train-0.tar": NAMED, "_info.json": INFO}, "1 shard(s) are missing, such as train-1.tar"),
        ({"train-00.tar": NAMED, "train-03.tar": NAMED}, "2 shard(s) are missing, such as number 1"),
        ({"train-1-of-3.tar": NAMED}, "2 shard(s) are missing, such as number 0"),
        ({"train.tar": NAMED, "extra.tar": NAMED}, "Ignoring 1 tar file(s)"),
        ({"train.tar": shard(names=["a", "b", "-1"])}, "Ignoring 2 image(s) without a class"),
        ({"train.tar": tar(TREE | {"a/1.dng": ""})}, "the format is not supported"),
        ({"train.tar": tar(TREE | {"a/1.CR3": "", "b/1.psd": ""})}, "Ignoring 2 image(s)"),
        ({"train.tar": NAMED, "test.tar": shard(names=["-1"] * 3)}, "have no labels and are not used"),
    ],
)
def test_what_is_missing_or_left_out_is_announced(tmp_path, notices, files, notice):
    opened(write_all(tmp_path, files))
    assert any(notice in line for line in notices), notices


def test_an_unreadable_image_is_named_or_skipped(tmp_path, notices):
    write_all(tmp_path, both(tar(TREE | {"b/bad.png": flat(0)[:45]})))
    with pytest.raises(UserError, match=r"train-000\.tar/b/bad\.png: .* dataset\.skip_unreadable=true"):
        opened(tmp_path)
    assert checked_labels(held_out(opened(tmp_path, skip_unreadable=True, workers=2))) == [0, 0, 1, 1, 2, 2]
    assert any("val-000.tar/b/bad.png" in line for line in notices)


@pytest.mark.parametrize("hold_mb", [0, 1])
def test_pixels_are_what_a_person_sees(tmp_path, hold_mb):
    write_all(tmp_path / "turned", both(tar({"a/0.png": tagged(6, "PNG"), "b/0.png": encoded(UPRIGHT)})))
    data = opened(tmp_path / "turned", image_size=(8, 16), resize=8, hold_mb=hold_mb)
    assert (as_bytes(held_out(data)[0]) == UPRIGHT).all()
    write_all(tmp_path / "deep", both(tar({f"{name}/0.png": deep_colour(4095, 819, 0) for name in "ab"})))
    data = opened(tmp_path / "deep", hold_mb=hold_mb)
    assert (data.info.levels["white_level"], as_bytes(held_out(data)[0])[0, 0, 0].tolist()) == (4095, [255, 51, 0])


def test_the_index_and_the_pixels_are_reused_until_a_tar_changes(tmp_path, monkeypatch):
    opened(write_all(tmp_path, both(NAMED)))
    with monkeypatch.context() as patch:
        patch.delattr("runner.data.folders.tars._images_in")
        patch.delattr("runner.data.folders.files._decode")
        assert checked_labels(held_out(opened(tmp_path))) == [0, 0, 1, 1, 2, 2]
    before = (path := tmp_path / "val-000.tar").stat()
    write(path, shard([2] * 6, "abc"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size and checked_labels(held_out(opened(tmp_path))) == [2] * 6
    write(tmp_path / "val-001.tar", shard([0], "abc"))
    data = opened(tmp_path, hold_mb=0)
    assert checked_labels(held_out(data)) == [0] + [2] * 6
    write(path, shard([0], "abc"))
    with pytest.raises(UserError, match=r"val-000\.tar has changed during the run"):
        held_out(data)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files")  # noqa: PTH112
def test_no_shard_stays_open_and_a_spawned_worker_can_be_sent_the_images(tmp_path):
    write_all(tmp_path, {f"train-{number}.tar": shard([number % 3], "abc") for number in range(60)})
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    images = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(corpus(tmp_path).train))
    for index in range(60):
        with images.open(index, 0) as (picture, label):
            assert picture.getpixel((0, 0))[0] == 100 * label == 100 * (index // 20)
    assert len(os.listdir("/proc/self/fd")) <= before + 1  # noqa: PTH208
    assert len(set(images.keys.tolist())) == 60  # though every shard calls its image 0.png
