"""A split is part of a model's history: no route scores a model on its training images without saying so."""

import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data.catalog import stored_description
from runner.data.history import keys_of
from runner.data.options import DatasetOptions
from runner.data.sampling import hold_out_by_name
from runner.errors import UserError
from tests.data.kit import SMALL, as_bytes, encoded, epoch, held_out, load, opened, write
from tests.hardware.runs import completed
from tests.support import TINY


def add(root, numbers, classes="abcd"):
    """Each image's pixels say its number."""
    for number in numbers:
        image = Image.new("RGB", (8, 8), (number // 256, number % 256, 0))
        write(root / classes[number % len(classes)] / f"{number}.png", encoded(image))
    return root


def numbers_in(pair):
    return {256 * high + low for high, low, _ in as_bytes(pair[0])[:, 0, 0].tolist()}


def model_of(data):
    return SimpleNamespace(classes=data.info.classes, data=stored_description(data.info, DatasetOptions()))


def scored(root, model, **options):
    return opened(root, classes=model.classes, train=False, models=[model], **options)


def sides(names, labels, fraction, seed):
    mask = hold_out_by_name(keys_of(name.encode() for name in names), np.array(labels), fraction, seed)
    return dict(zip(names, mask.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_each_class_gives_its_share_and_a_new_file_moves_one_other_at_most(seed):
    draw = random.Random(seed)
    fraction, names = draw.choice([0.1, 0.25, 0.5]), [f"IMG_{number:04}.jpg" for number in range(420)]
    labels = [draw.choice([0, 0, 0, 1, 2, 2]) for _ in names]
    before = sides(names[:400], labels[:400], fraction, seed)
    for count in range(401, 420):
        after = sides(names[:count], labels[:count], fraction, seed)
        assert sum(before[name] != after[name] for name in before) <= 1
        held = np.bincount(labels[:count], list(after.values()))
        assert np.abs(held - fraction * np.bincount(labels[:count])).max() <= 0.5 + 1e-9
        before = after
    assert sides(names[:count], labels[:count], fraction, seed + 1) != after


def test_five_classes_of_thirty_each_hold_out_three(tmp_path):
    assert held_out(opened(add(tmp_path, range(150), "abcde")))[1].bincount().tolist() == [3] * 5


def with_copies(root):
    for path in list(root.rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    return root


def test_copies_stay_on_one_side(tmp_path):
    model = model_of(first := opened(add(tmp_path, range(80))))
    spared, root = numbers_in(held_out(first)), with_copies(tmp_path)
    for data in (opened(root), continued := opened(root, models=[model])):
        assert not numbers_in(held_out(data)) & numbers_in(epoch(data)) and data.info.trained_on == {}
        assert held_out(data)[1].bincount().tolist() == [4] * 4
    assert numbers_in(held_out(continued)) == spared


@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.5, 0.7])
def test_chance_leaves_no_class_untrained_and_no_side_empty(fraction):
    labels = np.repeat([0, 1, 2, 4], [1, 2, 10, 12])
    for seed in range(100):
        held = np.array(list(sides([f"{row}.png" for row in range(25)], labels, fraction, seed).values()))
        assert set(labels[~held]) == {0, 1, 2, 4} and held.any()
        assert fraction < 0.1 or {2, 4} <= set(labels[held])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_after(2)
def test_no_chain_of_runs_and_changed_files_hides_a_trained_image(tmp_path, notices, seed):
    draw, root = random.Random(seed), add(tmp_path / "root", range(40))
    model, trained, spared, fraction = None, set(), set(), draw.choice([0, 0.3])
    for turn in range(7):
        files = sorted(root.rglob("*.png"))
        if model is not None and (change := draw.choice(["add", "remove", "rename"])) == "add":
            add(root, range(100 * turn, 100 * turn + 8))
        elif model is not None:
            for path in draw.sample(files, 3):
                path.unlink() if change == "remove" else path.rename(path.with_stem(f"{path.stem}_"))
        purpose = draw.choice(["train", "resume", "score"]) if model else "train"
        if purpose != "resume":
            fraction = draw.choice([fraction, 0, 0.2, 0.5])
        options = {"seed": draw.randrange(1000), "val_fraction": fraction}
        notices.clear()
        if purpose == "score":
            data = scored(root, model, **options)
        else:
            data = opened(root, models=[model] * bool(model), resumed=purpose == "resume", **options)
        val = numbers_in(held_out(data))
        assert data.info.trained_on.get("val", 0) == len(val & trained)
        assert any("is trained on" in line for line in notices) == bool(val & trained)
        if any(f"{number}.png" in {path.name for path in root.rglob("*.png")} for number in spared):
            assert not val & trained
        if purpose != "score":
            model, spared = model_of(data), val
            trained |= numbers_in(epoch(data))


@pytest.mark.slow
def test_weights_keep_their_split_under_another_seed(run_cli):
    # Without a learning rate the weights stand, so equal losses mean equal samples.
    still = ("epochs=1", "amp=O0", "optimizer.lr=0", "batch_size=16")
    run = completed(run_cli(*TINY[:4], "model=lenet300", *still, "seed=1", "dataset.val_fraction=0.5"))
    for route in (still, ("mode=eval", "amp=O0")):
        later = completed(run_cli(f"weights={run.folder}", "seed=2", *route))
        assert later.summary["val_loss"] == pytest.approx(run.summary["val_loss"], rel=1e-6)
        assert "Keeping the split" in later.output and "val_trained_on" not in later.summary


def test_validating_on_what_the_weights_trained_on_is_said_and_counted(run_cli):
    run = completed(run_cli(*TINY, "epochs=1"))
    child = completed(run_cli(f"weights={run.folder}", "dataset.val_fraction=0.25", "epochs=1", "model.width=16"))
    assert "trained on 16 of the 16 validation samples" in child.output
    assert child.summary["val_trained_on"] == 16


@pytest.mark.slow
def test_an_added_or_swapped_image_moves_no_other(run_cli, tmp_path):
    root = add(tmp_path / "noise", range(60))
    run = completed(run_cli(*SMALL, f"dataset.root={root}", "epochs=1", "batch_size=16"))
    export = completed(run_cli("mode=export", f"weights={run.folder}", "export.formats=[safetensors]"))
    victim = min(numbers_in(epoch(opened(root))))
    add(root, [1000])
    for weights in (run.folder, export.folder):
        score = completed(run_cli("mode=eval", f"weights={weights}", "amp=O0"))
        assert score.summary["val_samples"] == run.summary["val_samples"]
        assert score.summary["val_loss"] == pytest.approx(run.summary["val_loss"], rel=1e-5)
        assert "The data has changed" in score.output
    held = run.checkpoint()["data"]["split"]["held"]
    next(root.rglob(f"{victim}.png")).unlink()
    resumed = completed(run_cli(f"resume={run.folder}", "epochs=2"))
    assert "The data has changed" in resumed.output and resumed.checkpoint()["data"]["split"]["held"] == held


def test_a_training_image_moved_to_the_validation_folder_is_recognised(tmp_path):
    add(tmp_path / "train", range(8))
    add(tmp_path / "val", range(8, 12))
    model = model_of(data := opened(tmp_path))
    assert data.info.trained_on == {}
    (tmp_path / "train/a/0.png").rename(tmp_path / "val/a/other.png")
    assert scored(tmp_path, model).info.trained_on == {"val": 1}
    assert scored(tmp_path / "train", model).info.trained_on == {"val": 7}


@pytest.mark.parametrize("fraction", [0, 0.25])
@pytest.mark.parametrize("same_names", [False, True])
def test_other_images_are_all_scored_and_only_true_copies_raise_an_alarm(tmp_path, caplog, same_names, fraction):
    model = model_of(data := opened(add(tmp_path / "first", range(40)), val_fraction=fraction))
    photos = add(tmp_path / "second", range(100, 132))
    for path in list(photos.rglob("*.png")) if same_names else ():
        path.rename(path.with_stem(str(int(path.stem) - 100)))
    with caplog.at_level("INFO", "runner.data"):
        info = scored(photos, model, val_fraction=fraction).info
    assert (info.val_samples, info.trained_on) == (32, {})
    assert "trained on none of these 32 images" in caplog.text and "WARNING" not in caplog.text
    leak = next((tmp_path / "first").rglob(f"{min(numbers_in(epoch(data)))}.png"))
    shutil.copy(leak, photos / leak.parent.name / "leak.png")
    info = scored(photos, model, val_fraction=fraction).info
    assert (info.val_samples, info.trained_on) == (33, {"val": 1})


def test_scoring_other_images_under_the_very_same_names_is_not_silent(tmp_path, notices):
    model = model_of(opened(add(tmp_path / "own", range(40))))
    for path in add(tmp_path / "other", range(40)).rglob("*.png"):
        write(path, encoded(Image.new("RGB", (8, 8), (0, int(path.stem), 9))))
    assert scored(tmp_path / "own", model).info.val_samples == 4
    assert not any("other content" in line for line in notices)
    assert scored(tmp_path / "other", model).info.val_samples == 4
    assert any("other content" in line and "a folder named test" in line for line in notices)
    assert scored((tmp_path / "other").rename(tmp_path / "test"), model).info.val_samples == 40


def test_scoring_counts_the_images_that_it_passes_over(tmp_path, notices):
    for split, numbers in {"train": range(8), "val": range(8, 12), "test": range(12, 18)}.items():
        add(tmp_path / split, numbers)
    opened(tmp_path, train=False, classes=tuple("abcd"))
    assert any(line.endswith(f"are not used: 6 in {tmp_path / 'test'}.") for line in notices)


def test_a_teacher_gives_its_split_or_is_counted(tmp_path):
    root = add(tmp_path, range(80))
    teacher, own = (opened(root, seed=seed, val_fraction=0.5) for seed in (1, 2))
    student = opened(root, seed=2, val_fraction=0.5, models=[model_of(teacher)])
    assert numbers_in(held_out(student)) == numbers_in(held_out(teacher)) != numbers_in(held_out(own))
    both = opened(root, val_fraction=0.5, models=[model_of(own), model_of(teacher)])
    assert numbers_in(held_out(both)) == numbers_in(held_out(own))
    assert both.info.trained_on == {"val": len(numbers_in(held_out(own)) & numbers_in(epoch(teacher)))}


@pytest.mark.slow
def test_a_released_run_keeps_its_split_and_pixels_or_hears_that_the_data_changed(run_cli, tmp_path):
    root = add(tmp_path / "photos", range(40))
    for path in root.rglob("*.png"):
        image = Image.open(path).convert("RGBA")
        image.putalpha(0)
        image.save(path)
    released = ("dataset.pixels=stored", "dataset.split_by=position", "dataset.labels_from=folders")
    run = completed(run_cli(*SMALL, *released, f"dataset.root={root}", "epochs=1"))
    old = {key: run.checkpoint()[key] for key in ("state_dict", "classes", "config", "train_samples")}
    for key in ("pixels", "split_by", "labels_from"):
        del old["config"]["dataset"][key]
    torch.save(old | {"format_version": 1}, tmp_path / "old.pth")
    scoring = ("mode=eval", f"weights={tmp_path / 'old.pth'}", "amp=O0")
    score = completed(run_cli(*scoring))
    assert (score.summary["val_samples"], score.summary["val_loss"]) == (4, pytest.approx(run.summary["val_loss"]))
    add(root, [40])
    assert "The data has changed" in completed(run_cli(*scoring)).output


def test_a_moved_dataset_keeps_its_split(tmp_path, notices):
    data = opened(add(tmp_path / "here", range(40)), seed=3, val_fraction=0.3)
    val, model = numbers_in(held_out(data)), model_of(data)
    assert numbers_in(held_out(scored(shutil.move(tmp_path / "here", tmp_path / "there"), model))) == val
    assert not any("changed" in line for line in notices)


def test_a_damaged_record_is_a_message():
    options = {"kind": "synthetic", "image_size": 4, "train_samples": 20, "val_samples": 4}
    model = model_of(load(**options))
    model.data["split"]["held"] = "not base64"
    with pytest.raises(UserError, match="record of their split is damaged"):
        load(models=[model], **options)


def test_pages_that_differ_only_at_their_edge_are_not_taken_for_copies(tmp_path):
    for number in range(16):
        page = Image.new("RGB", (128, 128), "white")
        page.putpixel((number, 0), (0, 0, 0))
        write(tmp_path / ("train", "val")[number // 8] / "ab"[number % 2] / f"{number}.bmp", encoded(page, "BMP"))
    assert opened(tmp_path).info.trained_on == {}


@pytest.mark.parametrize(
    ("classes", "after_weights", "warning"),
    [("abc", False, "trained on other classes"), ("abcd", True, "began from others"), ("xyz", False, None)],
)
def test_format_1_weights_whose_history_cannot_be_known_say_so(tmp_path, caplog, classes, after_weights, warning):
    split = {"seed": 0, "fraction": 0.0, "train_samples": 36, "after_weights": after_weights}
    opened(add(tmp_path, range(40)), models=[SimpleNamespace(classes=tuple(classes), data={"split": split})])
    assert warning in caplog.text if warning else "may count training" not in caplog.text


@pytest.mark.slow
def test_a_sweep_does_not_recommend_a_run_that_was_validated_on_its_training_samples(run_cli):
    data = ("model=mlp_bn", "dataset=synthetic", "dataset.image_size=8", "dataset.train_samples=128", "workers=0")
    seen = completed(run_cli(*data, "epochs=3")).folder
    fair = completed(run_cli(*data, "epochs=1", "dataset.val_fraction=0.5", "optimizer.lr=0")).folder
    sweep = run_cli("-m", f"weights={seen},{fair}", "dataset.val_fraction=0.5", "epochs=1", "optimizer.lr=0")
    assert "was trained on 64 of its validation samples" in sweep.output
    assert str(fair) in next(line for line in sweep.output.splitlines() if line.startswith("Best:"))
