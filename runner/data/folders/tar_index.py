"""The images in a split's tar files, read where they lie."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from runner.data.archives import MAX_MEMBER_BYTES
from runner.data.cache import Arrays, stamp
from runner.data.decoding import EXTENSIONS, UnreadableImageError
from runner.data.folders.layout import is_filler, role_of
from runner.data.folders.outputs import imagenet_ids
from runner.data.folders.packed import PackedIndex, Texts, arranged
from runner.data.folders.tables import WNID, lines_of, read_bytes
from runner.data.folders.tar_layout import Tars, series_of, stem_of
from runner.data.folders.tar_members import Member, images_in, under
from runner.data.options import DatasetOptions
from runner.data.workers import in_workers
from runner.errors import UserError

log = logging.getLogger(__name__)

_ANNOUNCED_BYTES = 2**26


class TarIndex(PackedIndex):
    def __init__(self, tars: Tars, options: DatasetOptions, workers: int) -> None:
        self._files = [str(file) for file in tars.files]
        self._stamps = [stamp(file) for file in self._files]
        field = None if options.label_column is None else str(options.label_column)
        listed, is_imagenet = _listed_classes(tars), options.kind == "imagenet"
        version = [[file.name for file in tars.files], self._stamps, field, listed, is_imagenet]
        super().__init__(
            tars.pattern, tars.files[0], version, partial(_scan, tars, field, listed, is_imagenet, workers)
        )
        self.has_labels = bool(self._arrays["has_labels"][0])  # in .cls or .json files
        self._members = Texts(self._arrays["members"])
        self.unsupported = list(Texts(self._arrays["unsupported"]))

    def path(self, index: int) -> str:
        return f"{self._files[self._arrays['tars'][index]]}/{self._members[index]}"

    def content(self, index: int) -> bytes:
        tar, offset, size = (int(self._arrays[key][index]) for key in ("tars", "offsets", "sizes"))
        if size > MAX_MEMBER_BYTES:
            raise UnreadableImageError(self.path(index), "it is larger than 256 MiB")
        # Opened for each image, as a file of its own would be. So workers share no position, and keep no shard open.
        try:
            with open(self._files[tar], "rb") as file:  # noqa: PTH123 (a Path for each image is slow)
                if file.seek(0, 2) != self._stamps[tar][2]:
                    raise UserError(f"{self._files[tar]} has changed during the run. Restore it, and resume.")
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise UserError(f"Cannot read {self._files[tar]}: {error.strerror}. Restore it, and resume.") from None


def _listed_classes(tars: Tars) -> list[str]:
    """The names of the class numbers, a line for each, as beside CLIP Benchmark's shards."""
    source = next((path for place in tars.places if (path := place / "classnames.txt").is_file()), None)
    return [line.strip() for line in lines_of(read_bytes(source), source) if line.strip()] if source else []


def _scan(tars: Tars, field: str | None, listed: list[str], is_imagenet: bool, workers: int) -> Arrays:
    if (size := sum(file.stat().st_size for file in tars.files)) > _ANNOUNCED_BYTES:
        log.info("Indexing %s (%.1f GB); later starts reuse the index.", tars.pattern, size / 1e9)
    scan, count = partial(images_in, field=field), min(workers, len(tars.files))
    images: list[Member] = []
    unsupported: list[str] = []
    counts = []
    with closing(in_workers(scan, tars.files, count) if count > 1 else (scan(file) for file in tars.files)) as found:
        for members in found:
            readable = [member for member in members if member.name.lower().endswith(EXTENSIONS)]
            unsupported += (member.name for member in members if not member.name.lower().endswith(EXTENSIONS))
            images += readable
            counts.append(len(readable))
    tar_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    paths, labels = [image.path for image in images], [image.label for image in images]
    has_labels = any(label is not None for label in labels)
    if not has_labels and _are_classes(tars.files):
        folders = [stem_of(file.name) for file in tars.files]
        paths = [under(folders[tar], path) for tar, path in zip(tar_of.tolist(), paths, strict=True)]
    if is_imagenet and not listed and set(labels) == set(map(str, range(1000))):
        listed = list(imagenet_ids())
    arrays = arranged(_unwrapped(paths, tars), labels if has_labels else None, listed, tars.pattern)
    order = arrays.pop("order")
    return arrays | {
        "has_labels": np.array([has_labels]),
        "tars": tar_of[order],
        "offsets": np.array([image.offset for image in images], np.int64)[order],
        "sizes": np.array([image.size for image in images], np.int64)[order],
        "members": Texts.pack(images[at].name for at in order.tolist()),
        "unsupported": Texts.pack(unsupported),
    }


def _are_classes(files: list[Path]) -> bool:
    """As cat.tar and dog.tar are, or the tars inside ImageNet's, and numbered shards are not."""
    return len(set(map(series_of, files))) > 1 or all(WNID.fullmatch(stem_of(file.name)) for file in files)


def _unwrapped(paths: list[str], tars: Tars) -> list[str]:
    """Without the folders that hold everything, as `tar cf train.tar data/train` stores them."""
    while True:
        tops = {path.partition("/")[0] if "/" in path else "" for path in paths}
        roles = {role_of(Path(top)) for top in tops}
        if "train" in roles and roles & {"val", "test"}:
            raise UserError(
                f"{tars.pattern} holds both training and held-out folders. Unpack it, or make a tar for each of them."
            )
        if len(tops) != 1 or not (top := tops.pop()):
            return paths
        if not (any(roles) or is_filler(Path(top)) or all(path.count("/") > 1 for path in paths)):
            return paths
        paths = [path.partition("/")[2] for path in paths]
