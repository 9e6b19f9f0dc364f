"""A user's own dataset."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from runner.errors import UserError
from tests.data.kit import checked_labels, class_folders, epoch, held_out, load

FORMS = {
    "PIL": lambda level: Image.new("RGB", (6, 4), (level,) * 3),
    "bytes, channels last": lambda level: np.full((4, 6, 3), level, np.uint8),
    "bytes, channels first": lambda level: torch.full((3, 4, 6), level, dtype=torch.uint8),
    "float tensor": lambda level: torch.full((3, 4, 6), level / 255),
    "float64 array": lambda level: np.full((3, 4, 6), level / 255),
}


def custom(samples, **options):
    return load(kind="custom", factory=lambda train: samples, **options)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_image(form):
    samples = [(FORMS[form](100 * label), torch.tensor(label)) for label in (2, 0, 1)]
    data = custom(samples, augment={"flip": True})
    assert (data.info.input_shape, data.info.classes) == ((3, 4, 6), ("0", "1", "2"))
    assert checked_labels(held_out(data)) == [2, 0, 1]
    assert sorted(checked_labels(epoch(data))) == [0, 1, 2]
    assert epoch(custom(samples, image_size=5, augment={"crop": "resized"}))[0].shape == (3, 3, 5, 5)


def test_the_datasets_own_randomness_does_not_depend_on_workers():
    class Noisy:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.tensor([[random.random(), np.random.rand(), torch.rand(()).item()]]), index % 2

    alone, _ = epoch(custom(Noisy()))
    assert torch.equal(alone, epoch(custom(Noisy(), workers=2))[0])
    assert len(torch.cat([alone, epoch(custom(Noisy()), 1)[0]]).unique()) == 36


def test_validation_labels_follow_the_training_classes(tmp_path):
    class_folders(tmp_path / "True")
    class_folders(tmp_path / "False", "ac", each=1)
    for options in ({}, {"train": False, "classes": ("a", "b", "c")}):
        data = load(tmp_path, "custom", factory=lambda root, train: ImageFolder(f"{root}/{train}"), **options)
        assert checked_labels(held_out(data)) == [0, 2]


IMAGE = torch.zeros(3, 4, 4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield IMAGE, 0


class CountedStream(Stream):
    def __len__(self):
        return 2


def test_a_stream_that_can_also_be_indexed_is_read_by_index():
    class Both(CountedStream):
        def __getitem__(self, index):
            return IMAGE, index

    assert held_out(custom(Both()))[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        (iter([]), "__len__ and __getitem__"),
        (Stream(), r"an IterableDataset \(Stream\).* exact resume .* dataset=folder"),
        (CountedStream(), "an IterableDataset"),
        ([IMAGE], "not a pair"),
        ([(IMAGE, "cat")], "it must be an integer"),
        ([(IMAGE, 1), (IMAGE, -1)], "Sample 1 of list has the label -1"),
        ([("a.png", 0)], "must be a PIL image"),
        ([(IMAGE, 0), (IMAGE[:1], 1)], "unlike the first"),
        ({0: (IMAGE, 0), 5: (IMAGE, 1)}, "Sample 1 of dict failed at .*KeyError"),
    ],
)
def test_a_faulty_dataset_is_explained(samples, message):
    with pytest.raises(UserError, match=message):
        epoch(custom(samples))
