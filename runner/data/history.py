"""What a model has trained on and what was held out from it, as its files record them."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from runner.errors import UserError

_KEY_BYTES = 6  # a million keys against 100,000 others match by chance once in 2,800 datasets
_MOST_BYTES = 2**31


class Trained(Protocol):
    """A checkpoint or weights file. Its `data` holds the record under `split`."""

    @property
    def classes(self) -> tuple[str, ...] | None: ...

    @property
    def data(self) -> dict[str, Any] | None: ...


def keys_of(parts: Iterable[bytes]) -> np.ndarray:
    digests = (hashlib.blake2b(part, digest_size=_KEY_BYTES).digest() for part in parts)
    return np.fromiter(map(int.from_bytes, digests), np.int64)


def among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted."""
    return known.take(np.searchsorted(known, keys), mode="clip") == keys if len(known) else np.zeros(len(keys), bool)


def united(sets: Iterable[np.ndarray]) -> np.ndarray:
    """Sorted, each once. np.unique takes several times as long."""
    keys = np.sort(np.concatenate(list(sets)))
    return keys[np.diff(keys, prepend=-1) > 0]


@dataclass(frozen=True)
class SampleKeys:
    """The samples that training may use, before any are held out."""

    classes: tuple[str, ...]
    labels: np.ndarray
    keys: np.ndarray  # of each one's name, or of its position if it has none
    fingerprints: np.ndarray | None = None  # of each file's content
    is_named: bool = True

    @classmethod
    def by_position(cls, kind: str, classes: tuple[str, ...], labels: np.ndarray) -> "SampleKeys":
        # Consecutive keys take almost no room in a record.
        keys = keys_of([repr((kind, classes)).encode()]) + np.arange(len(labels))
        return cls(classes, labels, keys, is_named=False)

    def digest(self) -> str:
        return hashlib.sha256(self.keys.tobytes() + self.labels.astype(np.int64).tobytes()).hexdigest()[:16]

    def within(self, known: np.ndarray, by_name: bool = True) -> np.ndarray:
        """A mask of the samples that are `known` by name or by content."""
        found = among(self.keys, known) & by_name
        return found if self.fingerprints is None else found | among(self.fingerprints, known)


@dataclass(frozen=True)
class History:
    trained: np.ndarray  # sorted keys and fingerprints, of this run and of every run that it started from
    held: np.ndarray  # sorted keys
    fraction: float  # the part of the pool that `held` was drawn as
    digest: str  # of the pool
    has_fingerprints: bool

    @classmethod
    def of(cls, pool: SampleKeys, held: np.ndarray, fraction: float, earlier: Sequence["History"] = ()) -> "History":
        """After training on all of the pool but `held`, a mask."""
        used = united(keys[~held] for keys in (pool.keys, pool.fingerprints) if keys is not None)
        trained = united([used, *(history.trained for history in earlier)]) if earlier else used
        spared = (history.held[~among(history.held, trained)] for history in earlier)
        has_fingerprints = pool.fingerprints is not None or any(history.has_fingerprints for history in earlier)
        return cls(trained, united([pool.keys[held], *spared]), fraction, pool.digest(), has_fingerprints)

    @classmethod
    def read(cls, record: dict[str, Any]) -> "History":
        try:
            sets = _unpacked(record["trained"]), _unpacked(record["held"])
            return cls(*sets, float(record["fraction"]), str(record["digest"]), bool(record["has_marks"]))
        except (KeyError, TypeError, ValueError, zlib.error):
            raise UserError("The weights' record of their split is damaged. Copy the file again.") from None

    def is_about(self, pool: SampleKeys) -> bool:
        """Whether these are the recorded files, perhaps with changes, and not others that share some names."""
        if not pool.is_named or self.digest == pool.digest():
            return True
        held, trained = among(pool.keys, self.held), among(pool.keys, self.trained)
        shares_names = 2 * held.sum() >= len(self.held) or 2 * (held | trained).sum() >= len(held)
        return bool(held.any() and shares_names and not self.differs_in_content(pool))

    def differs_in_content(self, pool: SampleKeys) -> bool:
        """Whether most files that have a trained one's name are not that file."""
        if not self.has_fingerprints or pool.fingerprints is None:
            return False
        same = among(pool.fingerprints[among(pool.keys, self.trained)], self.trained)
        return bool(2 * same.sum() <= len(same))

    def record(self) -> dict[str, Any]:
        """Plain values, since an export keeps them as JSON."""
        sets = {"trained": _packed(self.trained), "held": _packed(self.held)}
        return sets | {"fraction": self.fraction, "digest": self.digest, "has_marks": self.has_fingerprints}


def _packed(keys: np.ndarray) -> str:
    """The gaps between sorted keys, a byte plane at a time, so that their leading zeros compress away."""
    planes = np.diff(keys, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8).T
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(compressor.compress(planes.tobytes()) + compressor.flush()).decode()


def _unpacked(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES), np.uint8)
    return planes.reshape(8, -1).T.copy().view("<i8").ravel().cumsum()
