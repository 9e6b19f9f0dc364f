"""A dataset that comes as one archive."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from runner.data.unlabelled import InputFiles
from runner.errors import UserError
from tests.data.kit import (
    archive,
    checked_labels,
    encoded,
    epoch,
    flat,
    held_out,
    opened,
    tar,
    texture,
    write,
    write_all,
)

TREE = {f"photos/{name}/{number}.png": flat(100 * label) for label, name in enumerate("ab") for number in range(2)}


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return file.getvalue()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("splits", [("train", "val"), ("",)])
@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar", "tar"])
def test_an_archive_gives_what_its_folder_does(tmp_path, kind, splits):
    for number in range(24):
        folder = tmp_path / "photos" / splits[number % len(splits)] / ("café", "猫", "oak")[number % 3]
        write(folder / f"{number}.png", encoded(texture(8, 8, number)))
    packed = shutil.make_archive(str(tmp_path / "photos"), kind, tmp_path, "photos")
    ours, theirs = opened(packed), opened(tmp_path / "photos")
    assert (ours.info, ours.info.split) == (theirs.info, theirs.info.split)
    for part in (epoch, held_out):
        assert all(map(lambda one, other: one.equal(other), part(ours), part(theirs)))


def test_it_is_unpacked_once_and_again_when_it_changes(tmp_path, notices):
    path = write(tmp_path / "photos.zip", zipped(TREE))
    opened(path), opened(path)
    assert sum("Unpacking" in line for line in notices) == 1
    write(path, zipped({name.replace("/b/", "/c/").replace("/", "\\"): image for name, image in TREE.items()}))
    assert opened(path).info.classes == ("a", "c")
    assert len(list((tmp_path / "cache").rglob("*.png"))) == 4


@pytest.mark.parametrize("pack", [("a.zip", zipped), ("a.tar.gz", archive)], ids=["zip", "tar"])
def test_no_member_is_written_outside_its_folder(tmp_path, pack):
    for name in ("../../../../out.png", "a/../../../../../out.png", "..\\..\\out.png", "C:/out.png"):
        with pytest.raises(UserError, match="lies outside it"):
            opened(write(tmp_path / pack[0], pack[1](TREE | {name: flat(0)})))
        assert not list(tmp_path.rglob("*.png"))


def test_links_become_copies_and_lead_no_file_outside(tmp_path):
    def with_link(name, target):
        file = io.BytesIO(archive(TREE, "w"))
        with tarfile.open(fileobj=file, mode="a") as packed:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            packed.addfile(link)
            packed.addfile(tarfile.TarInfo("photos/away/notes.txt"))
        return opened(write(tmp_path / "a.tgz", file.getvalue()))

    data = with_link("photos/b/2.png", "1.png")
    assert sorted(checked_labels(epoch(data)) + checked_labels(held_out(data))) == [0, 0, 1, 1, 1]
    for target in (str(tmp_path), "b", "away"):
        with pytest.raises(UserError, match=r"has the link photos/away, .* tar -h"):
            with_link("photos/away", target)
    link = zipfile.ZipInfo("photos/c")
    link.external_attr = 0o120777 << 16
    with pytest.raises(UserError, match="has the link photos/c"):
        opened(write(tmp_path / "a.zip", zipped(TREE | {link: "b"})))
    assert not (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(("limit", "value"), [("_MAX_UNPACKED_BYTES", 200), ("_MAX_UNPACKED_FILES", 3)])
def test_an_archive_past_the_limits_is_refused_and_leaves_nothing(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(f"runner.data.archives.{limit}", value)
    with pytest.raises(UserError, match="more than 1 TiB or 20 million files"):
        opened(write(tmp_path / "a.zip", zipped(TREE)))
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize(("name", "content"), [("a.zip", zipped(TREE)), ("a.tgz", archive(TREE))], ids=["zip", "tar"])
def test_an_archive_cut_short_is_refused(tmp_path, name, content):
    for size in range(0, len(content), 37):
        with pytest.raises(UserError, match="Replace it with a complete copy"):
            opened(write(tmp_path / name, content[:size]))


NAMES = {
    "utf-8": "café",
    "cp437": "café",
    "cp850": "maçã",
    "gbk": "向日葵和玫瑰",
    "cp866": "собаки",
    "cp1251": "собаки",
}


@pytest.mark.parametrize(("encoding", "name"), NAMES.items())
def test_names_in_a_zip_that_does_not_state_their_encoding(tmp_path, encoding, name):
    stand_in = "x" * len(name.encode(encoding))
    content = zipped({path.replace("/b/", f"/{stand_in}/"): image for path, image in TREE.items()})
    path = write(tmp_path / "a.zip", content.replace(stand_in.encode(), name.encode(encoding)))
    assert opened(path).info.classes == ("a", name)


def under(folder, numbers=range(2)):
    return {f"{folder}/{name}/{n}.png": flat(100 * label) for label, name in enumerate("ab") for n in numbers}


WHOLE = {
    "named splits": under("x/seg_train") | under("x/seg_test", [2]),
    "a spare folder": under("train") | under("extra"),
    "lists": under("x/images") | {"x/meta/train.txt": "a/0\nb/0\n", "x/meta/test.txt": "a/1\nb/1\n"},
    "a table": {f"images/{n}.png": flat(n // 2 * 100) for n in range(4)} | {"labels.csv": "0,a\n1,a\n2,b\n3,b\n"},
}


@pytest.mark.parametrize("layout", WHOLE)
def test_a_plain_tar_of_a_whole_dataset_gives_what_its_folder_does(tmp_path, layout):
    ours = opened(write(tmp_path / "all.tar", tar(WHOLE[layout])))
    theirs = opened(write_all(tmp_path / "all", WHOLE[layout]))
    assert ours.info == theirs.info and ours.info.classes == ("a", "b")
    assert checked_labels(held_out(ours)) == checked_labels(held_out(theirs))


def test_a_plain_tar_of_one_split_is_read_in_place(tmp_path):
    assert opened(write(tmp_path / "all.tar", tar(under("x/train")))).info.classes == ("a", "b")
    assert not list(tmp_path.rglob("*.png"))


def test_results_name_an_image_by_its_place_in_the_archive(tmp_path):
    path = write(tmp_path / "a.zip", zipped(under("train") | under("val", [7])))
    assert Path(opened(path).name("val", 1)) == path / "val/b/7.png"
    files = InputFiles(path)
    assert (len(files), files.name(5), Path(files.path(5)).read_bytes()) == (6, "val/b/7.png", flat(100))


@pytest.mark.parametrize("names", [("bus", "car", "train"), ("boots", "training_shoes"), ("beaker", "test_tube")])
def test_a_class_with_subfolders_is_not_taken_for_a_split(tmp_path, names):
    for name in names:
        write_all(tmp_path / "train", under(name))
    assert opened(tmp_path).info.classes == names
    with pytest.raises(UserError, match=f"{names[-1]} could be a split, or a class beside {names[0]}"):
        opened((tmp_path / "train").rename(tmp_path / "photos"))


def test_an_unwritable_cache_is_only_a_warning(tmp_path, monkeypatch, notices):
    monkeypatch.setenv("RUNNER_CACHE_DIR", str(write(tmp_path / "file", "") / "cache"))
    assert opened(write(tmp_path / "a.tgz", archive(TREE))).info.classes == ("a", "b")
    assert any("Set RUNNER_CACHE_DIR" in line for line in notices)
