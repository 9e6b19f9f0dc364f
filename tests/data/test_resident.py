"""Images that stay on a card give the batches that the host would make. Here the CPU stands in for the card."""

import numpy as np
import pytest
import torch

from runner.data import batches, resident
from runner.data.augment import first_draws, seeded
from runner.data.source import Feed
from tests.data.kit import CPU, as_bytes, encoded, epoch, joined, load, texture, write

ROOM = 10**6
RESIZED = {"crop": "resized", "flip": True}


@pytest.fixture
def photos(tmp_path):
    for number, size in enumerate([(40, 60), (90, 30), (9, 9), (3, 70), (64, 64), (17, 23)] * 2):
        write(tmp_path / "train" / "ab"[number % 2] / f"{number}.png", encoded(texture(*size, seed=number)))
    for name in "ab":
        write(tmp_path / "val" / name / "0.png", encoded(texture(20, 20, seed=99)))
    return tmp_path


def test_the_first_draws_are_torchs():
    seeds = [0, 1, 12345, 2**31, 2**32 - 1]
    for seed, draws in zip(seeds, first_draws(np.array(seeds), 23), strict=True):
        with seeded(seed):
            assert draws.tolist() == [*torch.rand(11, 2).flatten().tolist(), torch.rand(()).item()]


@pytest.mark.parametrize(("interpolation", "channels"), [("bilinear", 3), ("bicubic", 3), ("bilinear", 1)])
def test_photos_get_the_workers_crops_and_flips(photos, monkeypatch, interpolation, channels):
    monkeypatch.setattr(resident, "_PIXELS_AT_ONCE", 10_000)
    data = load(photos, image_size=(12, 16), interpolation=interpolation, channels=channels, augment=RESIZED)
    for number in range(3):
        expected, labels = epoch(data, number, 5)
        assert data.needs_workers
        actual, same_labels = epoch(data, number, 5, room=ROOM)
        assert not data.needs_workers
        gaps = np.abs(as_bytes(actual).astype(int) - as_bytes(expected))
        assert torch.equal(labels, same_labels)
        assert gaps.max() <= 2 and gaps.mean() < 0.05


@pytest.mark.parametrize(
    ("settings", "room"),
    [
        ({"augment": RESIZED}, 1000),
        ({"augment": RESIZED, "reader_version": 1}, ROOM),  # a stored run
        ({"augment": RESIZED, "interpolation": "nearest"}, ROOM),
        ({"augment": RESIZED | {"trivial_augment": True}}, ROOM),
    ],
)
def test_the_rest_is_left_to_the_workers(photos, settings, room):
    data = load(photos, **settings)
    assert torch.equal(epoch(data)[0], epoch(data, room=room)[0])
    assert data.needs_workers


@pytest.mark.parametrize("augment", [{"crop": "padded", "flip": True, "repeats": 2, "mixup": 1.0}, RESIZED])
def test_it_does_not_matter_how_many_batches_are_made_at_once(monkeypatch, augment):
    data = load(kind="synthetic", image_size=8, train_samples=30, val_samples=2, augment=augment)

    def from_the_third(**feed):
        return joined(data.train_batches(Feed(4, CPU, rank=1, world_size=2, **feed), 1, 2, 99))

    expected = from_the_third()
    for at_once in (1, 1000, 10**6):
        monkeypatch.setattr(batches, "_BYTES_AT_ONCE", at_once)
        tolerance = 2.1 / 255 if augment is RESIZED else 0
        torch.testing.assert_close(from_the_third(room=ROOM), expected, rtol=0, atol=tolerance)
