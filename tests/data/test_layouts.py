"""Labels come from where they are: a table, split lists, file names, or the folders' numbers."""

import shutil

import pytest
import torch
from torch import nn

from runner.data.folders.imagenet import imagenet_ids
from runner.errors import UserError
from runner.models.small import LeNet300
from tests.data.kit import SMALL, checked_labels, class_folders, epoch, flat, held_out, opened, write, write_all
from tests.hardware.runs import completed

NAMES = ("bean", "corn", "leek")


def pictures(root, form, numbers=range(12)):
    """Image n is of class n % 3."""
    for n in numbers:
        write(root / form.format(n=n, name=NAMES[n % 3]), flat(100 * (n % 3)))
    return root


def rows(form, numbers=range(12)):
    def row(n):
        hot = ",".join(str(int(n % 3 == at)) for at in range(3))
        return form.format(n=n, name=NAMES[n % 3], label=n % 3, hot=hot, other=n % 2, side=int(n < 9)) + "\n"

    return "".join(map(row, numbers))


def all_labels(data):
    return sorted(checked_labels(epoch(data)) + checked_labels(held_out(data)))


TABLES = {
    "plain": "image_id,label\n" + rows("{n}.jpg,{name}"),
    "no heading or extension": rows("{n},{name}"),
    "class first": "breed;file\n" + rows("{name};train_images/{n}.jpg"),
    "one-hot": "filename, bean, corn, leek\n" + rows("{n}.jpg,{hot}"),
    "other columns": "image,site,diagnosis\n" + rows("{n}.jpg,s{other},{name}"),
    "number and name": "id,code,kind\n" + rows("{n}.jpg,{label},{name}"),
    "pandas index": ",file,kind\n" + rows("{n},{n}.jpg,{name}"),
    "spreadsheet": ("Our plants\r\n\r\nFile\tClass\r\n" + rows('"{n}.JPG"\t {name} \r')).encode("utf-16"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_labels_flat_training_images(tmp_path, form):
    write_all(pictures(tmp_path, "train_images/{n}.jpg"), {"train.csv": TABLES[form], "test_images/1.jpg": flat(0)})
    data = opened(tmp_path)
    assert (data.info.classes, all_labels(data)) == (NAMES, [0] * 4 + [1] * 4 + [2] * 4)


@pytest.mark.parametrize("folder", ["", "images", "photos", "train"])
def test_train_labels_names_the_table(tmp_path, folder):
    table = write(tmp_path / "mine.csv", rows("{n}.jpg,{name}"))
    pictures(tmp_path / "root" / folder, "{n}.jpg")
    assert all_labels(opened(tmp_path / "root", train_labels=str(table))) == [0] * 4 + [1] * 4 + [2] * 4


def test_numbers_in_a_table_are_classes_in_their_own_order(tmp_path):
    write(pictures(tmp_path, "train/{n}.jpg") / "train.csv", rows("{n}.jpg,{label}").replace(",2", ",10"))
    data = opened(tmp_path)
    assert (data.info.classes, len(all_labels(data))) == (("0", "1", "10"), 12)


@pytest.mark.parametrize("source", ["auto", "file_names"])
def test_one_table_or_the_names_label_both_splits(tmp_path, source):
    pictures(pictures(tmp_path, "train/{name}.{n}.jpg", range(9)), "val/{name}.{n}.jpg", [10, 11])
    write(tmp_path / "labels.csv", rows("{name}.{n}.jpg,{name}"))
    data = opened(tmp_path, labels_from=source)
    assert (data.info.classes, data.info.train_samples, checked_labels(held_out(data))) == (NAMES, 9, [1, 2])


def test_roboflow_has_a_one_hot_table_in_each_split(tmp_path):
    for split, numbers in (("train", range(9)), ("valid", range(9, 12))):
        table = "filename, bean, corn, leek\n" + rows("{n}.jpg, {hot}", numbers)
        write(pictures(tmp_path / split, "{n}.jpg", numbers) / "_classes.csv", table)
    data = opened(tmp_path)
    assert (data.info.train_samples, checked_labels(held_out(data))) == (9, [1, 2, 0])  # 10, 11, 9


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,site,kind\n" + rows("{n}.jpg,s{other},{name}"), r"2 \(site\), 3 \(kind\).*dataset.label_column"),
        ("file,a,b,c\n" + rows("{n}.jpg,{hot}").replace("4.jpg,0", "4.jpg,1"), "line 6: .* marked as a and b"),
        (rows("{n}.jpg,{name}").replace("4.jpg,corn", "4.jpg,"), "line 5: the image has no class"),
        (rows("{n}.jpg,{name}").replace("4.jpg", "4.jgp"), r"name no image.*'4\.jgp'.*4\.jpg has no row"),
        (rows("{n}.jpg,{name}") + "4.jpg,bean\n", "another label"),
        (rows("{n}.jpg,{name}").replace("4.jpg,corn", "4.jpg,corn."), "line 5: only this row .* others have 'corn'"),
        (rows("{n}.jpg,{label}").replace("4.jpg,1", "4.jpg,about 1"), "line 5: only this row .* others have numbers"),
        (rows("{n}.jpg,{label}").replace(",1", ",#DIV/0!"), "line 2: the image has no class"),
        (rows("{n},{name}").replace("4,corn", '4,"corn'), "line 5: the class .* has a control character"),
        (rows("{n}.jpg,{n}.5"), "measurements"),
        (rows("{n}.jpg,bean"), "only the class bean"),
        (rows("{n}.jpg"), "labels none of the images"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_doubtful_table_is_refused(tmp_path, table, message):
    write(pictures(tmp_path, "train/{n}.jpg") / "train.csv", table)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("column", ["kind", 3])
def test_label_column_decides(tmp_path, column):
    write(pictures(tmp_path, "train/{n}.jpg") / "train.csv", "file,site,kind\n" + rows("{n}.jpg,s{other},{name}"))
    assert opened(tmp_path, label_column=column).info.classes == NAMES


def tabled(root, cells, heading="image,label", form="{n}.png,{cell}"):
    """Image n has the grey level n, and the class cells[n]."""
    for n in range(len(cells)):
        write(root / f"train/{n}.png", flat(n))
    lines = [form.format(n=n, cell=cell, backwards=len(cells) - 1 - n) for n, cell in enumerate(cells)]
    return write(root / "train.csv", "\n".join([heading, *lines])).parent


def class_of_each(data):
    images, labels = (torch.cat(part) for part in zip(epoch(data), held_out(data), strict=True))
    return [data.info.classes[label] for label in labels[images[:, 0, 0, 0].argsort()]]


@pytest.mark.parametrize("classes", [("A", "B", "a", "b"), ("0101", "101", "0102"), ("01", "02", "10")])
def test_classes_are_spelt_as_given(tmp_path, classes):
    data = opened(tabled(tmp_path, classes * 3))
    assert (data.info.classes, class_of_each(data)) == (classes, [*classes] * 3)


@pytest.mark.parametrize(("usual", "stray"), [("oak", "Oak"), ("Oak", "oak"), ("01", "1")])
def test_a_rare_spelling_joins_the_common_one_with_a_notice(tmp_path, notices, usual, stray):
    root = tabled(tmp_path, [stray, *[usual, "02"] * 4])
    for _ in ("read", "cached"):
        notices.clear()
        assert class_of_each(opened(root)) == [usual, *[usual, "02"] * 4]
        assert any(f"{stray!r}, on 1 row(s), is taken for {usual!r}" in line for line in notices)


@pytest.mark.parametrize(
    ("heading", "form"),
    [
        ("image,notes,label", '{n}.png,"blurred\nretake, ""soon""",{cell}'),
        ('image;label;"notes\r\nby Ann"', '{n}.png;{cell};"one\r\n\r\ntwo"'),
        (",id,label", "{backwards},{n},{cell}"),
        ("Unnamed: 0,id,label", "{backwards},{n},{cell}"),
        ("id,image_id,label", "{backwards},{n},{cell}"),
    ],
)
def test_line_breaks_in_cells_and_index_columns_move_no_label(tmp_path, heading, form):
    cells = ["oak", "yew"] * 4
    assert class_of_each(opened(tabled(tmp_path, cells, heading, form))) == cells


def test_a_quote_that_is_never_closed_is_refused(tmp_path):
    root = tabled(tmp_path, ["oak,", 'yew,"big', "oak,", "yew,"], "image,label,notes")
    with pytest.raises(UserError, match="line 3: a quote that opens here takes in later rows"):
        opened(root)


def test_a_named_table_wins_over_folders(run_cli, tmp_path, notices):
    root = tmp_path / "places"
    for split, numbers in (("train", range(9)), ("val", range(9, 12))):
        pictures(root, split + "/x/{name}/{n}.jpg", numbers[1:])
        pictures(root, split + "/y/{name}/{n}.jpg", numbers[:1])
        write(
            root / f"{split}.txt",
            rows("/y/{name}/{n}.jpg {label}", numbers[:1]) + rows("/x/{name}/{n}.jpg {label}", numbers[1:]),
        )
    assert opened(root).info.classes == ("x", "y") and any("train.txt is not used" in line for line in notices)
    tables = {f"{split}_labels": str(root / f"{split}.txt") for split in ("train", "val")}
    data = opened(root, **tables)
    assert (data.info.classes, data.info.val_samples, len(all_labels(data))) == (("0", "1", "2"), 3, 12)
    # The tables stay with their images.
    run = completed(
        run_cli(*SMALL, f"dataset.root={root}", *(f"dataset.{k}={v}" for k, v in tables.items()), "epochs=1")
    )
    other = class_folders(tmp_path / "other", "012", order="012")
    assert completed(run_cli("mode=eval", f"weights={run.folder}", f"dataset.root={other}")).summary["val_samples"] == 6


@pytest.mark.parametrize("parts", [("birds/images", "segmentations"), ("birds/images", "masks"), ("jpg", "trimaps")])
def test_a_dataset_beside_its_masks_is_not_two_classes(tmp_path, parts):
    for part in parts:
        pictures(tmp_path / part, "{name}/{n}.jpg")
    with pytest.raises(UserError, match="look like parts of a dataset"):
        opened(tmp_path)
    assert opened(tmp_path / parts[0].partition("/")[0]).info.classes == NAMES


def lists(form, train="train.txt", test="test.txt"):
    return {train: rows(form, range(9)), test: rows(form, range(9, 12))}


LISTS = {
    "Food-101": lists("{name}/{n}", "meta/train.txt", "meta/test.txt"),
    "with classes": lists("images/{name}/{n}.jpg {name}", test="val.txt"),
    "Windows paths": lists("C:\\food\\images\\{name}\\{n}.jpg\r"),
    "only a test list": {"test.txt": rows("{name}/{n}.jpg", range(9, 12))},
    "CUB-200": {"images.txt": rows("{n} {name}/{n}.jpg"), "train_test_split.txt": rows("{n} {side}")},
}


@pytest.mark.parametrize("form", LISTS)
def test_lists_beside_the_images_give_the_split(tmp_path, form):
    data = opened(write_all(pictures(tmp_path, "images/{name}/{n}.jpg"), LISTS[form]))
    assert (data.info.classes, checked_labels(held_out(data))) == (NAMES, [0, 1, 2])
    assert sorted(checked_labels(epoch(data))) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_an_image_in_both_lists_is_refused(tmp_path):
    files = {"train.txt": rows("{name}/{n}"), "test.txt": rows("{name}/{n}", [3])}
    with pytest.raises(UserError, match=r"1 image\(s\), such as .*3\.jpg, are in both"):
        opened(write_all(pictures(tmp_path, "images/{name}/{n}.jpg"), files))


def test_images_beside_masks_are_not_two_classes(tmp_path):
    pictures(pictures(tmp_path, "images/{name}_{n}.jpg"), "annotations/trimaps/{name}_{n}.png")
    with pytest.raises(UserError, match=r"\(annotations, images\) look like parts.*labels_from=file_names"):
        opened(tmp_path)
    data = opened(tmp_path, labels_from="file_names")
    assert (data.info.classes, len(all_labels(data))) == (NAMES, 12)
    assert opened(tmp_path, labels_from="folders").info.classes == ("annotations", "images")


@pytest.mark.slow
def test_a_run_prints_its_classes_and_its_table_follows_the_root(run_cli, tmp_path):
    root = write_all(pictures(tmp_path / "first", "images/{n}.jpg"), lists("{n}.jpg,{name}", "mine.csv", "val.csv"))
    run = completed(run_cli(*SMALL, f"dataset.root={root}", f"dataset.train_labels={root / 'mine.csv'}", "epochs=1"))
    assert "Classes (train/val images): bean (3/1), corn (3/1), leek (3/1)" in run.output
    other = class_folders(tmp_path / "other", NAMES, order=NAMES)
    assert completed(run_cli("mode=eval", f"weights={run.folder}", f"dataset.root={other}")).summary["val_samples"] == 6
    completed(run_cli(f"resume={run.folder}", f"dataset.root={shutil.move(root, tmp_path / 'moved')}", "epochs=2"))


def always(path, answer, outputs=1000):
    model = LeNet300((3, 8, 8), outputs)
    *_, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    head.weight.data.zero_()
    head.bias.data.zero_()[answer] = 9
    torch.save(model.state_dict(), path)
    return *SMALL, "model=lenet300", f"weights={path}"


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """As ImageNet-V2. Sorted as text, the third folder would be 10."""
    root, image = tmp_path_factory.mktemp("numbered"), flat(0)
    for label in range(1000):
        write_all(root / "format-val" / str(label), {f"{n}.jpeg": image for n in range(11 if label == 2 else 1)})
    return root


@pytest.mark.slow
def test_numbered_folders_are_the_outputs_of_weights_without_names(run_cli, tmp_path, numbered):
    run = completed(run_cli(*always(tmp_path / "2.pth", 2), "mode=eval", f"dataset.root={numbered}"))
    assert (run.summary["val_samples"], run.summary["val_acc1"]) == (1010, pytest.approx(100 * 11 / 1010))


@pytest.mark.slow
def test_training_keeps_the_meaning_of_the_weights_outputs(numbered):
    data = opened(numbered / "format-val", imagenet_head=True)
    assert data.info.classes[:4] == ("0", "1", "2", "3")
    assert torch.cat([epoch(data, batch_size=512)[1], held_out(data)[1]]).bincount()[2] == 11


def test_weights_without_names_are_scored_on_every_image(run_cli, tmp_path):
    for label in range(12):
        write_all(tmp_path / "root" / str(label), {f"{n}.png": flat(0) for n in range(9 if label == 2 else 1)})
    run = completed(run_cli(*always(tmp_path / "2.pth", 2, 12), "mode=eval", f"dataset.root={tmp_path / 'root'}"))
    assert (run.summary["val_samples"], run.summary["val_acc1"]) == (20, 45)


def test_wordnet_ids_map_to_imagenets_outputs(run_cli, tmp_path):
    names = ["n01440764/0.jpg", *(f"n02102040/{n}.jpg" for n in range(3))]  # tench is 0, English springer 217
    root = write_all(tmp_path / "subset/val", dict.fromkeys(names, flat(0))).parent
    run = completed(run_cli(*always(tmp_path / "217.pth", 217), "mode=eval", f"dataset.root={root}"))
    assert (run.summary["val_samples"], run.summary["val_acc1"]) == (4, 75)
    assert list(imagenet_ids()) == sorted(set(imagenet_ids())) and len(imagenet_ids()) == 1000


@pytest.mark.parametrize(
    ("form", "heading", "row"),
    [("images/{n}.jpg", "file,label,split", "{n}.jpg,{name},"), ("images/{name}/{n}.jpg", "file,set", "{n}.jpg,")],
)
@pytest.mark.parametrize(("sides", "scored"), [(("Test", "Test", "Test"), 3), (("valid", "test", "valid"), 2)])
def test_a_column_divides_the_images_and_is_never_their_class(tmp_path, form, heading, row, sides, scored):
    pictures(tmp_path, form)
    lines = [rows(row + side, [n]) for n, side in enumerate(["train"] * 9 + [*sides])]
    data = opened(tmp_path, train_labels=str(write(tmp_path / "metadata.csv", f"{heading}\n{''.join(lines)}".encode())))
    assert data.info.classes == NAMES
    assert (len(checked_labels(epoch(data))), len(checked_labels(held_out(data)))) == (9, scored)


def test_a_split_column_in_other_words_is_not_passed_over_in_silence(tmp_path, notices):
    table = "file,label,split\n" + rows("{n}.jpg,{name},{side}")
    opened(write(pictures(tmp_path, "images/{n}.jpg") / "metadata.csv", table).parent)
    assert any("column 3 (split) does not divide the images" in line for line in notices)


def test_a_split_column_alone_gives_no_classes(tmp_path):
    pictures(tmp_path, "images/{n}.jpg")
    table = "file_name,split\n" + rows("{n}.jpg,train", range(9)) + rows("{n}.jpg,test", range(9, 12))
    write(tmp_path / "metadata.csv", table.encode())
    with pytest.raises(UserError, match="labels none of the images"):
        opened(tmp_path)


@pytest.mark.parametrize("names", [("chart", "image", "table"), ("mask", "no_mask")])
def test_a_class_may_be_called_image_or_mask(tmp_path, names):
    for name in names:
        pictures(tmp_path, f"train/{name}/{{n}}.jpg", range(3))
    assert opened(tmp_path).info.classes == names


@pytest.mark.parametrize(
    ("table", "labels_from", "trained"),
    [
        ("class,about\nbean,green\n", "auto", 11),
        (rows("{n}.jpg,{name}"), "auto", 12),
        (rows("{n}.jpg,{name}"), "folders", 11),
    ],
)
def test_a_general_table_labels_test_images_only_if_it_fits_and_the_run_looks_for_one(
    tmp_path, table, labels_from, trained
):
    pictures(pictures(tmp_path, "train/{name}/{n}.jpg"), "test/{n}.jpg")
    write(tmp_path / "metadata.csv", table.encode())
    assert opened(tmp_path, labels_from=labels_from, split_by="position").info.train_samples == trained


def test_a_label_column_without_a_table_is_not_passed_over_in_silence(tmp_path, caplog):
    opened(pictures(tmp_path, "{name}/{n}.jpg"), label_column="species")
    assert "dataset.label_column has no effect" in caplog.text


@pytest.mark.parametrize("slip", ["train.", ""])
def test_a_slip_in_the_split_column_is_refused_and_not_read_as_no_split(tmp_path, slip):
    pictures(tmp_path, "images/{n}.jpg")
    sides = ["train", slip, *["train"] * 7, *["test"] * 3]
    table = "file,label,split\n" + "".join(rows("{n}.jpg,{name}," + side, [n]) for n, side in enumerate(sides))
    write(tmp_path / "metadata.csv", table.encode())
    with pytest.raises(UserError, match="line 3: column 3 divides the images"):
        opened(tmp_path)


@pytest.mark.parametrize("folder", ["", "train/"])
@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1251", ["берёза", "сосна", "черёмуха"]),
        ("gbk", ["玫瑰", "向日葵", "郁金香"]),
        ("shift_jis", ["りんご", "バナナ", "みかん"]),
        ("cp1250", ["żółw", "łoś", "jeż"]),
    ],
)
def test_a_table_in_a_national_encoding_gives_the_right_names(tmp_path, notices, encoding, classes, folder):
    table = tabled(tmp_path, classes * 4, form=folder + "{n}.png,{cell}") / "train.csv"
    table.write_bytes(table.read_bytes().decode().encode(encoding))
    assert class_of_each(opened(tmp_path)) == classes * 4
    assert any("If its names look wrong" in line for line in notices)
