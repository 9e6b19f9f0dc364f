"""A flat validation folder, and each thing that can label it."""

import shutil

import pytest
import torch

from runner.data.folders import imagenet as sources
from runner.data.options import DatasetOptions
from runner.errors import UserError
from tests.data.kit import META_MAT, WNIDS, Touch, archive, checked_labels, class_folders, flat, held_out, load, write

LABELS = [2, 0, 1, 2]
IDS = [f"ILSVRC2012_val_{number:08d}" for number in range(1, 5)]
ROWS = [(image, WNIDS[label]) for image, label in zip(IDS, LABELS, strict=True)]
SOLUTION = "ImageId,PredictionString\n" + "".join(
    f"{image},{wnid} 1 2 3 4 {wnid} 5 6 7 8 \n" for image, wnid in ROWS[::-1]
)
DEVKIT = {
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": b"1\n2\n3\n1\n",
    "ILSVRC2012_devkit_t12/data/meta.mat": META_MAT,
}
SOURCES = {
    "solution": {"LOC_val_solution.csv": SOLUTION},
    "devkit": DEVKIT,
    "packed devkit": {"ILSVRC2012_devkit_t12.tar.gz": archive(DEVKIT)},
    "synset list": {"imagenet_2012_validation_synset_labels.txt": "".join(f"{wnid}\n" for _, wnid in ROWS)},
    "annotations": {f"Annotations/CLS-LOC/val/{image}.xml": f"<name>{wnid}</name>" for image, wnid in ROWS},
}


def imagenet(root, files, base=""):
    class_folders(root / base / "train", WNIDS, order=WNIDS)
    for image, label in zip(IDS, LABELS, strict=True):
        write(root / base / "val" / f"{image}.JPEG", flat(100 * label))
    for name, content in files.items():
        write(root / name, content)
    return root


def read_labels(source, files, classes):
    return sources.read_labels(source, files, classes, DatasetOptions())


def labels_of(root, **options):
    return checked_labels(held_out(load(root, "imagenet", **options)))


def test_a_table_is_matched_once_and_again_when_it_changes(tmp_path, monkeypatch):
    root = imagenet(tmp_path, SOURCES["solution"])
    assert labels_of(root) == LABELS
    with monkeypatch.context() as patch:
        patch.delattr("runner.data.folders.columns.match_table")
        assert labels_of(root) == LABELS
    write(root / "LOC_val_solution.csv", SOLUTION.replace(WNIDS[2], WNIDS[0]))
    assert held_out(load(root, "imagenet"))[1].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_gives_the_labels_and_no_file_moves(tmp_path, source):
    before = sorted(imagenet(tmp_path, SOURCES[source]).rglob("*"))
    assert labels_of(tmp_path) == LABELS
    assert sorted(tmp_path.rglob("*")) == before
    (tmp_path / "val" / f"{IDS[0]}.JPEG").unlink()
    assert labels_of(tmp_path) == LABELS[1:]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("classes", [WNIDS, None])
def test_evaluation_needs_no_training_folder(tmp_path, source, classes):
    shutil.rmtree(imagenet(tmp_path, SOURCES[source]) / "train")
    assert labels_of(tmp_path, train=False, classes=classes) == LABELS


def test_numbers_alone_do_not_give_the_classes(tmp_path):
    shutil.rmtree(imagenet(tmp_path, {"val.txt": "".join(f"{image}.JPEG 0\n" for image in IDS)}) / "train")
    with pytest.raises(UserError, match="weights carry no class names"):
        labels_of(tmp_path, train=False)


@pytest.mark.parametrize("root", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_tree_from_any_level(tmp_path, root):
    imagenet(tmp_path, {**SOURCES["solution"], "ILSVRC/Data/CLS-LOC/test/0.JPEG": flat(0)}, "ILSVRC/Data/CLS-LOC")
    assert labels_of(tmp_path / root) == LABELS


def test_a_half_sorted_folder(tmp_path):
    moved = imagenet(tmp_path, SOURCES["solution"]) / "val" / f"{IDS[0]}.JPEG"
    write(moved.parent / WNIDS[2] / moved.name, moved.read_bytes())
    moved.unlink()
    assert sorted(labels_of(tmp_path)) == sorted(LABELS)


def test_torchvisions_meta_file_is_read_and_never_run(tmp_path):
    torch.save(({}, [wnid for _, wnid in ROWS]), imagenet(tmp_path, {}) / "meta.bin")
    assert labels_of(tmp_path) == LABELS
    torch.save(Touch(tmp_path / "ran"), tmp_path / "meta.bin")
    with pytest.raises(UserError, match=r"meta\.bin is damaged"):
        labels_of(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_no_source_names_the_file_needed(tmp_path):
    with pytest.raises(UserError, match=r"Put LOC_val_solution\.csv or ILSVRC2012_devkit_t12\.tar\.gz in"):
        labels_of(imagenet(tmp_path, {}))


def rows(form):
    return "".join(form.format(image=image, wnid=wnid, label=WNIDS.index(wnid)) for image, wnid in ROWS)


SAVED = {
    "BOM and CRLF": SOLUTION.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": SOLUTION.replace("\n", "\r"),
    "UTF-16 with tabs": SOLUTION.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": SOLUTION.encode("utf-16-le"),
    "semicolons under a title": ("sep=;\nÉtiquettes;\n;\n" + SOLUTION.replace(",", ";")).encode("cp1252"),
    "quoted": rows('"{image}","{wnid} 1 2 3 4"\n'),
    "reordered, padded": rows(" {wnid} , {image}.jpeg ,,\n\n"),
    "Windows paths": rows("C:\\data\\val\\{image}.JPEG,{wnid}\n"),
    "Caffe": rows("{image}.JPEG {label}\n"),
    "numbers as floats": rows("{image}.JPEG,{label}.0\n"),
    "three decimals": rows("{image}.JPEG,{label}.000\n"),
    "three decimals after a comma": rows("{image}.JPEG;{label},000\n"),
    "full-width digits": rows("{image}.JPEG,{label}\n").replace(",2", ",\uff12"),
    "six decimals": rows("{image}.JPEG,{label:f}\n"),
    "exponents": rows("{image}.JPEG,{label:.18e}\n"),
    "pandas index": ",id,class\n" + "".join(f"{n},{image},{wnid}\n" for n, (image, wnid) in enumerate(ROWS)),
    "repeated": SOLUTION * 2,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    imagenet(tmp_path, {"mine.csv": SAVED[form]})
    assert labels_of(tmp_path, val_labels=str(tmp_path / "mine.csv")) == LABELS


WESTERN = [("café", "thé"), ("maçã", "pão"), ("Bär", "Straße"), ("bœuf", "crème")]
OTHERS = [("狗", "猫"), ("ねこ", "犬"), ("кошка", "собака"), ("قطة", "كلب")]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("count", [2, 7, 300])
@pytest.mark.parametrize("classes", WESTERN + OTHERS)
def test_class_names_survive_each_encoding(tmp_path, classes, count):
    files, labels = [f"{number}.png" for number in range(count)], [number % 2 for number in range(count)]
    text = "".join(f"{file},{classes[label]}\r\n" for file, label in zip(files, labels, strict=True))
    for encoding in UNICODE + ["cp1252"] * (classes in WESTERN):
        assert read_labels(write(tmp_path / "val.csv", text.encode(encoding)), files, classes)[0].tolist() == labels, (
            encoding
        )


@pytest.mark.parametrize("classes", [[f"c{n:04}" for n in range(2001)], [str(n) for n in range(2001)]], ids=["c", "n"])
def test_three_decimals_are_not_thousands_however_many_classes_there_are(tmp_path, classes):
    table = write(tmp_path / "val.csv", "a.png,2.000\nb.png,1.000\n")
    assert read_labels(table, ["a.png", "b.png"], classes)[0].tolist() == [2, 1]
    with pytest.raises(UserError, match=r"line 2: 1\.000 could be 1 or 1000"):
        read_labels(write(table, "a.png,999\nb.png,1.000\n"), ["a.png", "b.png"], classes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOLUTION.replace(IDS[1], "other"), f"no label for 1 of 4 images, such as {IDS[1]}"),
        (SOLUTION + f"{IDS[0]},{WNIDS[0]}\n", "line 6: .* was given another label"),
        (SOLUTION.replace(WNIDS[1], "n09999999"), "line 3: 'n09999999' is not one of"),
        (rows("{image},{wnid}," + WNIDS[0] + "\n"), "columns 2, 3 could each hold the classes"),
        (rows("{image},3\n"), "class number 3 is out of range"),
        (rows("{image},{label}\n").replace(",2", ",2.000"), r"line 1: 2\.000 could be 2 or 2000"),
        ("1,000\n2\n3\n1\n", "line 1: 1,000 could be 1 or 1000"),
        (rows("{image},{label}\n").replace(",1", ",n/a"), "line 3: 'n/a' is not a class number"),
        (bytes(range(255)), "not text in .*Save it as CSV"),
        ("1\n2\n3\n1\n", "Put the devkit's meta.mat beside it"),
        (f"{WNIDS[0]}\n" * 3, "has 3 labels, but the images' numbers run to 4"),
        (b"PK\3\4", "workbook"),
        ("", "labels none of the images"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        labels_of(imagenet(tmp_path, {"val.csv": content}))


def test_an_unlabelled_test_folder_is_not_used(tmp_path, notices):
    class_folders(tmp_path / "train", each=10)
    write(tmp_path / "test/0.png", flat(0))
    assert checked_labels(held_out(load(tmp_path))) == [0, 1, 2]
    assert any("have no labels and are not used" in line for line in notices)
