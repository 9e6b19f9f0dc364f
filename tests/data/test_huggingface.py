"""dataset=huggingface, on folders. No test reaches the hub."""

import pickle
import sys

import pytest

from runner.data.catalog import open_data
from runner.data.folders.imagenet import imagenet_ids
from runner.data.huggingface import read_huggingface
from runner.data.images import DataRequest
from runner.data.options import HuggingFaceOptions
from runner.errors import UserError
from tests.data.kit import SMALL, as_bytes, checked_labels, epoch, flat, held_out, load, tidy, write, write_all
from tests.data.test_pixels import UPRIGHT, tagged
from tests.hardware.runs import completed

pytestmark = pytest.mark.slow

LABELS = [2, 0, 1, 1, 0, 2]
FILES = [flat(100 * label) for label in LABELS]
CELLS = [{"bytes": file, "path": None} for file in FILES]
NAMES = ["abc"[label] for label in LABELS]


def loaded(name, **more):
    arguments = {key: more.pop(key) for key in ("classes", "train") if key in more}
    options = HuggingFaceOptions("huggingface", name=str(name), **{"image_size": 8, "pixels": "seen"} | more)
    return open_data(options, seed=0, workers=0, **arguments)


@pytest.fixture
def saved(datasets, tmp_path):
    def save(features=None, **splits):
        rows = {name: datasets.Dataset.from_dict(columns, features) for name, columns in splits.items()}
        datasets.DatasetDict(rows).save_to_disk(tmp_path / "saved")
        return tmp_path / "saved"

    return save


def assert_right(data, classes=("a", "b", "c")):
    assert data.info.classes == classes
    assert sorted(checked_labels(epoch(data))) == checked_labels(held_out(data)) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("columns", "options", "classes"),
    [
        ({"image": CELLS, "label": NAMES}, {}, "abc"),
        ({"id": range(6), "photo": FILES, "Label": [(2, 9, 10)[label] for label in LABELS]}, {}, ("2", "9", "10")),
        ({"x": FILES, "y": FILES[::-1], "kind": NAMES}, {"image_column": "x", "label_column": "kind"}, "abc"),
        ({"file": [f"{at}.png" for at in range(6)], "k": NAMES}, {"image_column": "file", "label_column": 2}, "abc"),
    ],
    ids=["names", "bytes and numbers", "chosen columns", "paths"],
)
def test_columns_are_found_or_named(saved, columns, options, classes):
    root = write_all(saved(train=columns, validation=columns), {f"{at}.png": file for at, file in enumerate(FILES)})
    assert_right(loaded(root, **options), tuple(classes))


def test_a_class_label_keeps_the_publishers_order_and_scores_by_name(saved, datasets):
    coarse, fine = datasets.ClassLabel(names=["all"]), datasets.ClassLabel(names=["z", "y", "x"])
    features = datasets.Features(img=datasets.Image(), coarse_label=coarse, fine_label=fine)
    columns = {"img": CELLS, "coarse_label": [0] * 6, "fine_label": LABELS}
    assert_right(loaded(root := saved(features, train=columns, test=columns)), ("z", "y", "x"))
    images, labels = held_out(loaded(root, train=False, classes=("x", "y", "z")))
    assert checked_labels((images, 2 - labels)) == [0, 0, 1, 1, 2, 2]


def test_imagenets_worded_classes_are_its_wordnet_ids(saved, datasets):
    names = ["tench, Tinca tinca", *map(str, range(998)), "toilet tissue, toilet paper, bathroom tissue"]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    data = loaded(saved(features, validation={"image": CELLS, "label": LABELS}), train=False, classes=imagenet_ids())
    assert (data.info.classes, checked_labels(held_out(data))) == (imagenet_ids(), [0, 0, 1, 1, 2, 2])


@pytest.mark.parametrize("labels", [{"label": [-1] * 6}, {"label": [None] * 6}, {"id": range(6)}])
def test_an_unlabelled_test_split_is_passed_over(saved, notices, labels):
    root = saved(train={"image": CELLS, "label": LABELS}, test={"image": CELLS, **labels})
    info = loaded(root).info
    assert (info.train_samples + info.val_samples, info.test_samples) == (6, 0)
    assert any("test split have no labels" in line for line in notices)
    with pytest.raises(UserError, match=r"has no labels|no single class"):
        loaded(root, val_split="test")


def test_splits_can_be_named(saved):
    columns = {"image": CELLS, "label": NAMES}
    root = saved(big=columns, small=columns, test={"image": CELLS[:1], "label": ["c"]})
    assert_right(loaded(root, train_split="big", val_split="small"))
    with pytest.raises(UserError, match=r"among: big, small, test\. Name the splits with dataset\.train_split"):
        loaded(root)


def test_a_changed_file_is_noticed_in_a_folder_that_the_library_reads(datasets, tmp_path):
    with pytest.raises(UserError, match="for a pattern"):
        loaded(tidy(tmp_path / "photos [2]"), train_split="train")
    root = tidy(tmp_path / "my photos (é)")
    ours, theirs = epoch(loaded(root, train_split="train")), epoch(load(root))
    assert ours[0].equal(theirs[0]) and ours[1].equal(theirs[1])
    write(root / "val/a/0.png", flat(7))
    assert as_bytes(held_out(loaded(root, train_split="train"))[0])[:, 0, 0, 0].tolist() == [7, 100, 200]


def test_images_that_the_library_leaves_out_are_counted(datasets, tmp_path, notices):
    names = [f"{name}/{stem}.png" for name in "ab" for stem in ("x_training_1", "x_training_2", "y", "z")]
    info = loaded(write_all(tmp_path / "root", dict.fromkeys(names, flat(0))), reader_version=1).info
    assert info.train_samples + info.val_samples == 4
    assert any("takes only 4 of the 8 images" in line for line in notices)


@pytest.mark.parametrize(("version", "column", "classes"), [(2, "label", ("a", "b", "c")), (1, "site", ("x", "y"))])
def test_a_column_named_label_goes_before_another_class_label(saved, datasets, notices, version, column, classes):
    types = {
        "image": datasets.Image(),
        "site": datasets.ClassLabel(names=["x", "y"]),
        "label": datasets.Value("string"),
    }
    root = saved(datasets.Features(types), train={"image": CELLS, "site": [0, 1] * 3, "label": NAMES})
    assert loaded(root, reader_version=version).info.classes == classes
    assert any(f"their classes from {column}" in line for line in notices)


def test_a_hub_repository_with_two_configurations(datasets, tmp_path):
    card = "---\nconfigs:\n"
    for subset, labels in (("letters", NAMES), ("numbers", LABELS)):
        card += f"- config_name: {subset}\n  data_dir: {subset}\n"
        for split in ("train", "test"):
            rows = datasets.Dataset.from_dict({"image": CELLS, "label": labels})
            rows.to_parquet(tmp_path / f"repo/{subset}/{split}-00000-of-00001.parquet")
    write(tmp_path / "repo/README.md", card + "---\n")
    assert_right(loaded(tmp_path / "repo", subset="letters"))
    with pytest.raises(UserError, match=r"letters.*numbers.*dataset\.subset"):
        loaded(tmp_path / "repo")
    path = tmp_path / "repo/numbers/test-00000-of-00001.parquet"
    assert loaded(path).info.classes == ("0", "1", "2")
    with pytest.raises(UserError, match=r"Cannot load the dataset .* files are complete"):
        loaded(write(path, path.read_bytes()[:-9]))


def test_the_bytes_go_through_our_decoder(saved, notices):
    columns = {"image": [tagged(6, "PNG"), b"damaged", None, tagged(3, "PNG")], "label": list("aabb")}
    root = saved(train=columns, test=columns)
    with pytest.raises(UserError, match=r"saved \[train\], row 1: it is empty, damaged or not an image"):
        loaded(root)
    images, labels = held_out(loaded(root, skip_unreadable=True, image_size=(8, 16), resize=8))
    assert labels.tolist() == [0, 1] and (as_bytes(images) == UPRIGHT).all()


def test_a_spawned_worker_is_sent_no_image(saved):
    options = HuggingFaceOptions("huggingface", name=str(saved(train={"image": CELLS, "label": NAMES})), hold_mb=0)
    sent = pickle.dumps(read_huggingface(options, DataRequest(options)).train)
    assert FILES[0] not in sent
    with pickle.loads(sent).open(5, 0) as (picture, label):
        assert (picture.getpixel((0, 0)), label) == ((200, 200, 200), 2)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": NAMES, "label": NAMES}, {}, "no image files in any of its columns.* It has: text, label"),
        ({"image": CELLS, "text": NAMES}, {}, r"Set dataset\.label_column"),
        ({"image": CELLS, "labels": [[0, 1]] * 6}, {}, "no single class for each image in labels"),
        ({"image": CELLS, "label": [0.5] * 6}, {}, "no single class"),
        ({"x": FILES, "y": FILES, "label": NAMES}, {}, r"x, y\. Choose one with dataset\.image_column"),
        ({"image": CELLS, "label": NAMES}, {"label_column": "lable"}, "Did you mean label"),
        ({"image": CELLS, "label": NAMES}, {"val_split": "dev"}, "not one of the dataset's splits"),
        ({"image": CELLS, "label": NAMES}, {"val_split": "train"}, "no training split"),
        ({"image": CELLS, "label": [-1] * 6}, {}, "no labelled images"),
        ({"image": CELLS, "label": NAMES}, {"root": "x"}, r"takes its folder as dataset\.name"),
        (
            {"image": CELLS, "label": NAMES},
            {"train_labels": "x"},
            "applies to dataset=folder and dataset=imagenet only",
        ),
    ],
)
def test_unusable_data_names_its_cause(saved, columns, options, message):
    with pytest.raises(UserError, match=message):
        loaded(saved(train=columns), **options)


def test_a_name_that_leads_nowhere(datasets, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="does not exist"):
        loaded(tmp_path / "gone")
    with pytest.raises(UserError, match=r"Cannot load the dataset nobody/nothing .* No folder has that name"):
        loaded("nobody/nothing")
    monkeypatch.setattr("runner.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match="needs the datasets extra"):
        loaded(tmp_path)


def test_only_a_hub_name_that_may_be_downloaded_leaves_the_library_online(saved, datasets, monkeypatch):
    rows, calls = datasets.load_from_disk(saved(train={"image": CELLS, "label": NAMES})), []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *it: calls.append((*it, datasets.config.HF_HUB_OFFLINE)) or rows
    )
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    for download in (False, True):
        loaded("owner/name", subset="small", download=download)
    assert calls == [("owner/name", "small", True), ("owner/name", "small", False)]


def test_a_streamed_dataset_is_refused_with_the_reason(datasets):
    stream = datasets.Dataset.from_dict({"label": LABELS}).to_iterable_dataset()
    with pytest.raises(UserError, match=r"an IterableDataset .* dataset=huggingface"):
        load(kind="custom", factory=lambda train: stream)


def test_a_run_finds_its_folder_again_from_anywhere(run_cli, saved, monkeypatch, tmp_path):
    columns = {"image": CELLS, "label": NAMES}
    monkeypatch.chdir(saved(train=columns, test=columns).parent)
    assert "needs dataset.name" in run_cli(*SMALL, "dataset=huggingface").output
    run = completed(run_cli(*SMALL, "dataset=huggingface", "dataset.name=saved", "epochs=1"))
    monkeypatch.chdir(run.folder)
    assert completed(run_cli(f"resume={run.folder}", "epochs=2")).summary["val_samples"] == 6


def test_a_pyarrow_too_new_for_numpy_gets_its_cure(run_cli, tmp_path, monkeypatch):
    (tmp_path / "datasets.py").write_text("raise ImportError('pyarrow requires NumPy 2.0 or newer, found 1.26.4')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "datasets", raising=False)
    run = run_cli("dataset=huggingface", f"dataset.name={tmp_path}")
    assert run.code == 1 and "pip install 'pyarrow<26'" in run.output


@pytest.mark.parametrize("labels", [[0.5, 1.5] * 2, [[0, 1]] * 4], ids=["measurements", "lists"])
def test_an_unusable_label_column_is_not_replaced_by_another(datasets, tmp_path, labels):
    rows = datasets.Dataset.from_dict({"image": [flat(0)] * 4, "site": list("xxyy"), "label": labels})
    rows.class_encode_column("site").to_parquet(tmp_path / "rows.parquet")
    options = HuggingFaceOptions(name=str(tmp_path / "rows.parquet"), image_size=8)
    with pytest.raises(UserError, match=r"no single class for each image in label\. Set dataset\.label_column"):
        open_data(options, seed=0, workers=0)
