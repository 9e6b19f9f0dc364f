"""Order and augmentation follow from the seed and the position alone."""

import multiprocessing
import random
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import RandomResizedCrop, v2

from runner.data.augment import first_draws, random_region, random_regions, seeded
from runner.data.sampling import derive, hold_out, share
from runner.data.source import Feed
from runner.errors import UserError
from tests.data.kit import CPU, as_bytes, class_folders, encoded, epoch, held_out, joined, load, texture, write

AUGMENTS = {
    "none": {},
    "padded": {"crop": "padded", "padding": 2, "flip": True},
    "resized": {"crop": "resized", "flip": True},
    "all": {"crop": "resized", "trivial_augment": True, "erasing": 0.5, "mixup": 0.2, "cutmix": 1.0, "repeats": 2},
}
each_augment = pytest.mark.parametrize("augment", AUGMENTS.values(), ids=AUGMENTS)


def synthetic(count=23, size=8, **options):
    """Each training image has a class of its own."""
    return load(kind="synthetic", image_size=size, train_samples=count, num_classes=count, val_samples=7, **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number in range(30):
        folder = root / ("train" if number < 23 else "val") / "abc"[number % 3]
        write(folder / f"{number}.jpg", encoded(texture(12 + number, 30, number), "JPEG"))
    return root


def same(first, second):
    return all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


@each_augment
@pytest.mark.parametrize("hold_mb", [0, 10])
def test_batches_do_not_depend_on_workers_ranks_start_or_layout(photos, augment, hold_mb):
    data = load(photos, augment=augment, hold_mb=hold_mb)
    whole = epoch(data, 1, batch_size=5)
    assert len(whole[0]) == 23
    assert same(whole, epoch(load(photos, augment=augment, hold_mb=hold_mb, workers=2), 1, batch_size=5))
    assert same(whole, epoch(data, 1, batch_size=5, channels_last=True))
    assert same([part[10:20] for part in whole], joined(data.train_batches(Feed(5, CPU), 1, 2, 4)))
    ranks = [data.train_batches(Feed(5, CPU, rank=rank, world_size=3), 1, 0, 5) for rank in range(3)]
    assert same(whole, joined(batch for step in zip(*ranks, strict=True) for batch in step))
    assert not same(whole, epoch(data, 2, batch_size=5))
    assert not same(whole, epoch(load(photos, augment=augment, hold_mb=hold_mb, seed=1), 1, batch_size=5))


@each_augment
def test_the_global_generators_are_left_alone(augment):
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    epoch(synthetic(augment=augment))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())


def test_an_epoch_has_each_sample_once_and_a_short_last_batch():
    batches = list(synthetic().train_batches(Feed(11, CPU), 0, 0, 99))
    assert [(len(batch.inputs), batch.global_size) for batch in batches] == [(11, 11), (11, 11), (1, 1)]
    assert sorted(torch.cat([batch.targets for batch in batches]).tolist()) == list(range(23))


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_ranks_evaluate_each_sample_once(world_size):
    data = synthetic()
    feeds = [Feed(4, CPU, rank=rank, world_size=world_size) for rank in range(world_size)]
    labels = [batch.targets.tolist() for feed in feeds for batch in data.eval_batches(feed, "val", None)]
    assert all(labels)
    assert sorted(label for batch in labels for label in batch) == list(range(7))


def test_a_capped_evaluation_samples_every_class_and_the_same_images_each_time(tmp_path):
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "val", each=30)
    first, second = (joined(load(tmp_path, seed=seed).eval_batches(Feed(10, CPU), "val", 3))[1] for seed in (0, 1))
    assert len(first) == 30 and first.bincount(minlength=3).min() >= 5
    assert torch.equal(first, second)


def test_padded_crops_take_every_shift_and_flip_and_nothing_else():
    plain, labels = epoch(synthetic(200), batch_size=64)
    augmented, same_labels = epoch(
        synthetic(200, augment={"crop": "padded", "padding": 1, "flip": True}), batch_size=64
    )
    assert torch.equal(labels, same_labels)
    seen = []
    for padded, image in zip(torch.nn.functional.pad(plain, (1, 1, 1, 1)), augmented, strict=True):
        seen += [
            (top, left, flip)
            for top, left, flip in np.ndindex(3, 3, 2)
            if torch.equal(padded[:, top : top + 8, left : left + 8], image.flip(2) if flip else image)
        ]
    assert (len(seen), len(set(seen))) == (200, 18)


@pytest.mark.parametrize("size", [(375, 500), (500, 200), (3, 400)])
def test_resized_crops_are_distributed_as_torchvisions(size):
    with seeded(0):
        ours = np.array([random_region(size, 0.2) for _ in range(3000)])
        image = torch.empty(1, *size)
        theirs = np.array([RandomResizedCrop.get_params(image, [0.2, 1], [3 / 4, 4 / 3]) for _ in range(3000)])
    assert (ours >= (0, 0, 1, 1)).all()
    assert (ours[:, :2] + ours[:, 2:] <= size).all()
    for one, other in zip(ours.T, theirs.T, strict=True):
        # Kolmogorov and Smirnov's distance, at the 0.1% level.
        assert max(abs((one <= value).mean() - (other <= value).mean()) for value in range(500)) < 0.05


def test_a_large_batchs_memory_is_reused_only_once_nothing_needs_it():
    batches = synthetic(90, size=200).train_batches(Feed(18, CPU), 0, 0, 5)
    view = next(batches).inputs[0].detach()
    kept = view.clone()
    addresses = {batch.inputs.data_ptr() for batch in batches}
    assert torch.equal(view, kept)
    assert len(addresses) == 2


def test_mixup_blends_images_as_it_blends_labels():
    plain, labels = epoch(synthetic())
    mixed, targets = epoch(synthetic(augment={"mixup": 1.0}))
    assert (targets > 0).sum(dim=1).tolist() == [2] * 23
    torch.testing.assert_close(mixed, torch.einsum("bn,nchw->bchw", targets, plain[labels.argsort()]))


def test_repeats_put_copies_in_one_batch():
    batch = next(synthetic(augment={"repeats": 4, "crop": "resized"}).train_batches(Feed(8, CPU), 0, 0, 1))
    assert batch.targets.unique(return_counts=True)[1].tolist() == [4, 4]
    assert len(batch.inputs.unique(dim=0)) > 2


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [8, 200])  # a large batch is allocated in another way
def test_normalisation_and_layout(size, channels_last):
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 2.0)
    pixels = torch.from_numpy(as_bytes(epoch(synthetic(size=size))[0])).permute(0, 3, 1, 2)
    feed = Feed(23, CPU, channels_last=channels_last)
    images = next(synthetic(size=size, mean=mean, std=std).train_batches(feed, 0, 0, 1)).inputs
    torch.testing.assert_close(
        images, (pixels / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    )
    assert images.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def test_batches_arrive_on_the_device(device):
    data = synthetic(augment=AUGMENTS["padded"])
    images, labels = joined(data.train_batches(Feed(4, torch.device(device)), 0, 0, 99))
    assert images.device.type == labels.device.type == device
    torch.testing.assert_close((images.cpu(), labels.cpu()), epoch(data))


@each_augment
def test_a_stage_scales_the_training_and_evaluation_sizes(augment):
    data = synthetic(size=16, train_size=12, augment=augment)
    assert [epoch(data, image_size=size)[0].shape[2:] for size in (8, None)] == [(8, 8), (12, 12)]
    assert [held_out(data, image_size=size)[0].shape[2:] for size in (8, None)] == [(8, 8), (16, 16)]


def test_one_pool_serves_every_epoch_split_and_size_and_leaves_no_file(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("runner.data.rendering._SHARED_MEMORY", tmp_path)
    others, pools = set(multiprocessing.active_children()), []
    alone = load(photos, hold_mb=0, augment=AUGMENTS["resized"])
    with closing(load(photos, hold_mb=0, workers=2, augment=AUGMENTS["resized"])) as data:
        for number, size in enumerate((4, 8, 12)):
            abandoned = data.train_batches(Feed(3, CPU), 9, 0, 99)
            next(abandoned)
            assert not list(tmp_path.iterdir())
            assert same(*(epoch(each, number, batch_size=2 + size, image_size=size) for each in (data, alone)))
            abandoned.close()
            assert same(*(held_out(each, image_size=size) for each in (data, alone)))
            pools.append(set(multiprocessing.active_children()) - others)
    assert len(pools[0]) == 2 and pools[0] == pools[1] == pools[2]


def test_erasing_blanks_the_boxes_that_torchvision_would():
    plain, labels = epoch(synthetic(), batch_size=23)
    erased, same_labels = epoch(synthetic(augment={"erasing": 1.0}), batch_size=23)
    for position, image in enumerate(plain):
        with seeded(derive(derive(0, 0), "erase", position)):
            box = v2.RandomErasing().make_params([image])
        assert torch.equal(erased[position], image if box["v"] is None else v2.functional.erase(image, **box))
    assert torch.equal(labels, same_labels) and not torch.equal(plain, erased)


def test_workers_end_with_the_data_and_a_dead_one_is_reported(photos):
    others = set(multiprocessing.active_children())
    with closing(load(photos, hold_mb=0, workers=2)) as data:
        left_open, batches = (data.train_batches(Feed(2, CPU), 0, 0, 99) for _ in range(2))
        next(batches)
        (set(multiprocessing.active_children()) - others).pop().kill()
        with pytest.raises(UserError, match="A data worker died"):
            list(batches)
        next(left_open)
        assert len(set(multiprocessing.active_children()) - others) == 2
    assert set(multiprocessing.active_children()) <= others


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_are_even_and_cover_the_batch(count, world_size):
    shares = [range(count)[share(count, rank, world_size)] for rank in range(world_size)]
    assert [position for own in shares for position in own] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=60), st.floats(0, 1), st.integers(0, 9))
def test_holding_out_partitions_in_proportion(labels, fraction, seed):
    labels, count = np.array(labels), int(fraction * len(labels))
    kept, held = hold_out(labels, count, seed)
    assert len(held) == count
    assert sorted([*kept, *held]) == list(range(len(labels)))
    expected = np.bincount(labels, minlength=4) * count / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=4) - expected).max() < 2


def test_two_epochs_show_both_sides_of_every_image():
    data = synthetic(augment={"flip": True})
    first, second = (images[labels.argsort()] for images, labels in (epoch(data, 4), epoch(data, 5)))
    assert torch.equal(first, second.flip(3))


@pytest.mark.parametrize(("min_area", "shape"), [(0.08, 1), (0.9, 4)])
def test_regions_drawn_together_are_those_drawn_alone(min_area, shape):
    random = np.random.default_rng(0)
    sizes, seeds = random.integers(1, random.choice([4, 40, 600], (300, 2))), random.integers(2**31, size=300)
    together = random_regions(sizes, min_area, shape, first_draws(seeds, 22))
    for size, seed, region in zip(sizes.tolist(), seeds.tolist(), together.T.tolist(), strict=True):
        with seeded(seed):
            assert random_region(size, min_area, shape) == tuple(region)
