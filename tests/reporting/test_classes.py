import csv
import logging
import tracemalloc

import numpy as np
import pytest

from runner.reporting.classes import report_classes
from runner.reporting.confusion import draw_confusion
from tests.reporting.samples import drawn_texts

NAMES = ["plane", "bird", "cat", "ship"]
UNEVEN = np.array([[0, 0, 40], [1, 0, 4], [1, 2, 1], [2, 2, 9], [2, 1, 3], [3, 3, 7]])


def table(folder):
    with (folder / "classes.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def drawn(tmp_path):
    def draw(classes, confusion):
        with drawn_texts(tmp_path / "confusion.png") as texts:
            draw_confusion(tmp_path / "confusion.png", classes, confusion)
        return texts

    return draw


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_table_agrees_with_scikit_learn(tmp_path, seed):
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

    random = np.random.default_rng(seed)
    classes, samples = random.integers(2, 30), random.integers(1, 200)
    true = random.choice(classes, samples, p=random.dirichlet(np.full(classes, 0.4)))
    predicted = np.where(random.random(samples) < random.random(), true, random.integers(0, classes, samples))
    confusion = np.column_stack(np.unique(np.column_stack([true, predicted]), axis=0, return_counts=True))

    report_classes(tmp_path, [f"c{index}" for index in range(classes)], random.permutation(confusion))

    rows, labels = table(tmp_path), range(classes)
    assert list(rows[0]) == ["class", "samples", "recall", "precision", "f1", "most_often_taken_for"]
    *scores, support = precision_recall_fscore_support(true, predicted, labels=labels, zero_division=np.nan)
    assert [int(row["samples"]) for row in rows] == list(support)
    for column, expected in zip(("precision", "recall", "f1"), scores, strict=True):
        assert [row[column] == "" for row in rows] == list(np.isnan(expected))
        np.testing.assert_allclose([float(row[column] or "nan") for row in rows], 100 * expected)
    wrong = confusion_matrix(true, predicted, labels=labels) * (1 - np.eye(classes))
    assert [row["most_often_taken_for"] for row in rows] == [f"c{row.argmax()}" if row.any() else "" for row in wrong]


def test_the_table_has_each_classs_scores(tmp_path):
    report_classes(tmp_path, NAMES, UNEVEN)
    cat = table(tmp_path)[2]  # 9 of its 12 are right, and one bird is taken for it
    assert (cat["samples"], cat["recall"], cat["precision"], cat["most_often_taken_for"]) == (
        "12",
        "75.0",
        "90.0",
        "bird",
    )
    assert float(cat["f1"]) == pytest.approx(2 * 75 * 90 / (75 + 90))


def test_names_stay_text(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    report_classes(tmp_path, ["=1+1", 'a,"b"\n\x1b[2J', "猫", "007"], UNEVEN)
    assert [row["class"] for row in table(tmp_path)] == ["'=1+1", 'a,"b"\n\x1b[2J', "猫", "007"]
    assert table(tmp_path)[1]["most_often_taken_for"] == "'=1+1"
    assert caplog.messages[0].isprintable()


@pytest.mark.parametrize(
    ("confusion", "line"),
    [
        (
            UNEVEN,
            "Weakest classes on the test split: bird (0 of 5, most often taken for plane); "
            "cat (9 of 12, most often taken for bird).",
        ),
        ([[index, index, 2] for index in range(4)], "Every sample of the test split is right."),
        ([[0, 0, 1], [1, 1, 1], [1, 0, 0]], "Every sample of the test split is right. It has no sample of 2 classes."),
        (
            [[0, 0, 1], [1, 1, 1], [2, 5, 1]],
            "Weakest class on the test split: cat (0 of 1, most often taken for output 5). It has no sample of ship.",
        ),
        (
            [[0, 1, 1], [1, 0, 2], [2, 0, 3], [3, 0, 4]],
            "Weakest classes on the test split: ship (0 of 4, most often taken for plane); cat (0 of 3, most often "
            "taken for plane); bird (0 of 2, most often taken for plane). 4 classes have no sample right.",
        ),
        ([], None),
    ],
)
def test_the_closing_line(tmp_path, caplog, confusion, line):
    caplog.set_level(logging.INFO)
    report_classes(tmp_path, NAMES, np.array(confusion, np.int64).reshape(-1, 3), "test")
    assert caplog.messages == ([line] if line else [])


def test_a_few_classes_are_drawn_as_a_matrix(drawn):
    texts = drawn(["$5 or $^", "W" * 300 + "1", "W" * 300 + "2", "ship"], UNEVEN)
    assert {"$5 or $^", "0 of 5 (0.0%)", "9 of 12 (75.0%)", "40", "Validation split: 56 of 64 right"} <= set(texts)
    assert len({text for text in texts if text.startswith("WWW")}) == 2


def test_names_that_would_look_alike_are_numbered(drawn, monkeypatch):
    from matplotlib import font_manager, get_data_path

    own = [font for font in font_manager.fontManager.ttflist if get_data_path() in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    assert {"? #0", "? #1", "crane #2", "crane #3"} <= set(drawn(["猫", "犬", "crane", "crane"], UNEVEN))


@pytest.mark.slow
def test_of_many_classes_the_weakest_are_named_without_a_dense_matrix(drawn):
    every = np.arange(21_000)
    right = np.column_stack([every, every, np.full_like(every, 10)])
    tracemalloc.start()
    try:
        texts = drawn([f"n{index}" for index in every], np.vstack([right, [[20_999, 7, 30], [20_999, 8, 2]]]))
        assert tracemalloc.get_traced_memory()[1] < 21_000**2 / 4
    finally:
        tracemalloc.stop()
    assert {"n20999", "10 of 42; taken for n7 (30), n8 (2)"} <= set(texts)


def test_many_classes_without_a_mistake_are_drawn(drawn):
    texts = drawn([str(index) for index in range(30)], np.array([[3, 3, 5]]))
    assert "Classes with a mistake: 0 of 30." in texts


def test_a_class_among_many_is_named_with_what_it_is_taken_for(drawn):
    texts = drawn([f"n{index}" for index in range(30)], np.array([[3, 3, 5], [29, 7, 3], [29, 29, 1]]))
    assert {"n29", "1 of 4; taken for n7 (3)"} <= set(texts)
