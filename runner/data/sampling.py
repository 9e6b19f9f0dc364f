"""Which samples go where. All randomness here is a function of the seed, never of a generator's history."""

import hashlib

import numpy as np

from runner.errors import UserError


def derive(*parts: int | str) -> int:
    """A 32-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*parts))


def epoch_order(count: int, seed: int, epoch: int, repeats: int) -> np.ndarray:
    """The sample at each position. Repeats keep the epoch's length, so it sees 1/repeats of the samples."""
    order = generator(seed, epoch, "order").permutation(count)
    return order if repeats == 1 else order[np.arange(count) // repeats]


def batch_positions(number: int, batch_size: int, count: int, repeats: int = 1) -> np.ndarray:
    positions = np.arange(number * batch_size, min((number + 1) * batch_size, count))
    # Mixup and cutmix pair neighbours, so copies of one image are dealt apart.
    return positions if repeats == 1 else positions[np.argsort(positions % repeats, kind="stable")]


def share(count: int, rank: int, world_size: int) -> slice:
    """One rank's consecutive part of `count` samples. The first ranks take the remainder."""
    each, remainder = divmod(count, world_size)
    start = rank * each + min(rank, remainder)
    return slice(start, start + each + (rank < remainder))


def scored_shares(
    indices: np.ndarray, batch_size: int, rank: int, world_size: int, limit: int | None
) -> list[tuple[np.ndarray, int]]:
    """One rank's part of each batch of a held-out split, where it has one, with the whole batch's size."""
    if limit is not None:  # the first images of a folder are all of one class
        indices = indices[np.sort(generator("capped").permutation(len(indices))[: limit * batch_size])]
    batches = [indices[first : first + batch_size] for first in range(0, len(indices), batch_size)]
    return [(own, len(batch)) for batch in batches if len(own := batch[share(len(batch), rank, world_size)])]


def held_out_count(samples: int, fraction: float) -> int:
    count = max(1, round(samples * fraction))
    if count >= samples:
        raise UserError(f"Holding out {fraction:g} of {samples} images (dataset.val_fraction) leaves none to train on.")
    return count


def hold_out(labels: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions kept and positions held out: exactly `count` of the latter, in each class's proportion."""
    shuffled = generator(seed, "hold out").permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, sizes = np.unique(labels[grouped], return_index=True, return_counts=True)
    quantile = np.empty(len(labels))
    quantile[grouped] = (np.arange(len(labels)) - np.repeat(starts, sizes) + 0.5) / np.repeat(sizes, sizes)
    ranked = shuffled[np.argsort(quantile[shuffled], kind="stable")]
    return np.sort(ranked[count:]), np.sort(ranked[:count])


def hold_out_by_name(
    keys: np.ndarray,
    labels: np.ndarray,
    fraction: float,
    seed: int,
    copies: np.ndarray | None = None,
    even: bool = True,
) -> np.ndarray:
    """A mask. Each sample draws a lot from its own key, and each class gives up its lowest, so a new file moves few.

    Samples with the same value in `copies` count as one. Unless `even`, the lots below `fraction` are held out.
    """
    held_out_count(len(keys), fraction)
    if copies is not None:
        by_key = np.argsort(keys)
        _, firsts, original_of = np.unique(copies[by_key], return_index=True, return_inverse=True)
        held, originals = np.zeros(len(keys), bool), by_key[firsts]
        if len(originals) > len(np.unique(labels[originals])):  # or else only parting copies leaves both sides filled
            held[by_key] = _lowest_lots(keys[originals], labels[originals], fraction, seed, even)[original_of]
            return held
    return _lowest_lots(keys, labels, fraction, seed, even)


def _lowest_lots(keys: np.ndarray, labels: np.ndarray, fraction: float, seed: int, even: bool) -> np.ndarray:
    lots = keys.astype(np.uint64) ^ np.uint64(derive(seed, "lot"))
    for _ in range(3):
        lots = (lots ^ lots >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    sizes = np.bincount(labels)
    shares, counts = sizes * fraction, np.bincount(labels[lots / 2.0**64 < fraction], minlength=len(sizes))
    if even:  # chance decides only for a class that is due less than half an image
        counts = np.where(shares < 0.5, counts.clip(max=1), np.floor(shares + 0.5))
    counts = np.minimum(np.maximum(counts, shares >= 1), sizes - 1)
    order, held = np.lexsort((lots, labels)), np.zeros(len(keys), bool)
    held[order] = np.arange(len(keys)) - np.repeat(sizes.cumsum() - sizes, sizes) < np.repeat(counts, sizes)
    if not held.any():
        held[np.lexsort((lots, sizes[labels] == 1))[0]] = True
    return held
