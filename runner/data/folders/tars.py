"""The images in a split's tar files, read where they lie."""

import json
import logging
import posixpath
import re
import tarfile
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from runner.data.archives import TAR_SUFFIXES, stem_of
from runner.data.cache import Entry, cached, stamp
from runner.data.decoding import EXTENSIONS, UnreadableImageError, unread_formats
from runner.data.folders.imagenet import imagenet_ids
from runner.data.folders.layout import is_filler, role_of, roles_in
from runner.data.folders.listing import Listing, Texts, arrange, is_litter
from runner.data.folders.tables import WNID, read_lines
from runner.data.images import DataRequest
from runner.data.options import DatasetOptions
from runner.data.workers import in_workers
from runner.errors import UserError, suggest

log = logging.getLogger(__name__)

SHARD_NUMBER = re.compile(r"(\d+)(?:-of-(\d+))?$")
_ANNOUNCED_BYTES = 2**26
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # how gzip, bzip2, xz and zstd begin
_NOTES = (".cls", ".json")
_MOST_PADDING = 2**21  # after the last member; tar's largest usual record is 1 MiB
_LONGEST_NOTE, _LARGEST_IMAGE = 2**24, 2**28
_IMAGENET_NAME = re.compile(r"\b(n\d{8}_\d+|ILSVRC2012_val_\d{8})\.jpe?g$")
_AFTER_KEY = re.compile(r"\.[^/]*$")


class Member(NamedTuple):
    name: str  # in the tar, after that of any inner tar
    path: str  # as it would be once unpacked
    offset: int
    size: int
    label: str | None = None  # None without a file for it


class TarListing(Listing):
    cure = "Give each image a class folder or a .cls file, or name a field of its .json file as dataset.label_column"

    def __init__(self, tars: list[Path], places: list[Path], request: DataRequest) -> None:
        self._files, self._stamps, options = list(map(str, tars)), list(map(stamp, tars)), request.options
        # The names of the class numbers, a line for each, as beside CLIP Benchmark's shards.
        names = next((path for place in places if (path := place / "classnames.txt").is_file()), None)
        lines = read_lines(names, reader_version=options.reader_version) if names else []
        listed = [line.strip() for line in lines if line.strip()]
        settings = options.label_column, options.kind, options.reader_version, unread_formats(options)
        version = [tar.name for tar in tars], self._stamps, listed, settings
        super().__init__(
            pattern_of(tars), tars[0], cached("tars", tars[0], version, partial(_scan, tars, listed, request))
        )
        self._members = Texts(self._entry["members"])

    def path(self, index: int) -> str:
        return f"{self._files[self._entry['tars'][index]]}/{self._members[index]}"

    def content(self, index: int) -> bytes:
        tar, offset, size = (int(self._entry[key][index]) for key in ("tars", "offsets", "sizes"))
        if size > _LARGEST_IMAGE:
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


def needs_unpacking(tar: Path) -> bool:
    """Whether it has splits, tables or linked folders, which reading in place would take for classes or pass over."""

    def look() -> Entry:
        with tar.open("rb") as file:
            members = [it for it in _opened(file, tar)[1] if not any(map(is_litter, it[0].split("/")))]
        images = [name for name, _ in members if name.lower().endswith(EXTENSIONS)]
        if 2 * sum(name.lower().endswith(_NOTES) for name, _ in members) >= len(images):  # a shard, or a tar of tars
            return {"needs": False}
        shared = posixpath.commonpath(images)
        tops = {name.removeprefix(shared).lstrip("/").rpartition("/")[0].partition("/")[0] for name in images}
        others = [(Path(name), it) for name, it in members if not name.lower().endswith(EXTENSIONS)]
        named = [*map(Path, tops), *(path for path, _ in others if path.suffix == ".txt")]
        is_more = any(path.suffix.lower() in (".csv", ".tsv") or it.issym() for path, it in others)
        return {"needs": is_more or any(map(roles_in, named))}

    return bool(cached("whole", tar, stamp(tar), look)["needs"])


def series_of(tar: Path) -> str:
    """What the names of a set of shards have in common."""
    return SHARD_NUMBER.sub("", stem_of(tar.name))


def pattern_of(tars: list[Path]) -> Path:
    """For messages."""
    shared = series_of(tars[0]) if series_of(tars[0]) == series_of(tars[-1]) else ""
    return tars[0] if len(tars) == 1 else tars[0].with_name(f"{shared}*.tar")


def _scan(tars: list[Path], listed: list[str], request: DataRequest) -> Entry:
    options, where, count = request.options, pattern_of(tars), min(request.workers, len(tars))
    if (size := sum(tar.stat().st_size for tar in tars)) > _ANNOUNCED_BYTES:
        log.info("Indexing %s (%.1f GB); later starts reuse the index.", where, size / 1e9)
    scan = partial(_images_in, options=options)
    with closing(in_workers(scan, tars, count) if count > 1 else (scan(tar) for tar in tars)) as results:
        found = list(results)
    images = [image for members in found for image in members]
    tar_of = np.repeat(np.arange(len(tars), dtype=np.int32), list(map(len, found)))
    paths, labels = [image.path for image in images], [image.label for image in images]
    has_labels, stems = any(label is not None for label in labels), [stem_of(tar.name) for tar in tars]
    # cat.tar and dog.tar are classes, as the tars inside ImageNet's are. Numbered shards are not.
    if not has_labels and (len(set(map(series_of, tars))) > 1 or all(map(WNID.fullmatch, stems))):
        paths = [_under(stems[tar], path) for tar, path in zip(tar_of.tolist(), paths, strict=True)]
    if options.kind == "imagenet" and not listed and set(labels) == set(map(str, range(1000))):
        listed = list(imagenet_ids())
    paths = _unwrapped(paths, where, options.reader_version > 1 and not has_labels)
    entry = arrange(paths, labels if has_labels else None, listed, where, unread_formats(options))
    images = [images[at] for at in entry["order"].tolist()]
    return entry | {
        "tars": tar_of[entry["order"]],
        "offsets": np.array([image.offset for image in images], np.int64),
        "sizes": np.array([image.size for image in images], np.int64),
        "members": Texts.pack(image.name for image in images),
    }


def _unwrapped(paths: list[str], where: Path, any_word: bool) -> list[str]:
    """Without the folders that hold everything, as `tar cf train.tar data/train` stores them."""
    while True:
        tops = {path.partition("/")[0] if "/" in path else "" for path in paths}
        roles = {role_of(Path(top)) for top in tops}
        nested = {path.partition("/")[0] for path in paths if any_word and path.count("/") > 1}  # as seg_train/CLASS
        if "train" in (named := roles.union(*(roles_in(Path(top)) for top in nested))) and named & {"val", "test"}:
            raise UserError(f"{where} holds both training and held-out folders. Set dataset.root to the tar itself.")
        if len(tops) != 1 or not (top := tops.pop()):
            return paths
        if not (any(roles) or is_filler(Path(top)) or all(path.count("/") > 1 for path in paths)):
            return paths
        paths = [path.partition("/")[2] for path in paths]


def _under(folder: str, path: str) -> str:
    """A class's tar may hold that class's folder, or only what was in it."""
    return f"{folder}/{path.removeprefix(posixpath.basename(folder) + '/')}"


def _images_in(tar: Path, options: DatasetOptions) -> list[Member]:
    """With those of the tars inside it."""
    with tar.open("rb") as file:
        return _images(file, tar, options, is_inner=False)


def _images(file: IO[bytes], tar: Path, options: DatasetOptions, is_inner: bool) -> list[Member]:
    images: list[Member] = []
    found_inside: list[Member] = []
    # A queue for each name, since a shard may use a key again for a later sample.
    notes: dict[str, deque[bytes]] = defaultdict(deque)
    archive, members = _opened(file, tar)
    for name, member in _files(members, tar):
        stem, _, extension = name.rpartition(".")
        if name.lower().endswith(EXTENSIONS):
            images.append(Member(name, name, member.offset_data, member.size))
        elif name.lower().endswith(_NOTES) and member.size <= _LONGEST_NOTE:
            file.seek(member.offset_data)
            notes[f"{stem}.{extension.lower()}"].append(file.read(member.size))
        elif name.lower().endswith(TAR_SUFFIXES) and not is_inner and (inner := archive.extractfile(member)):
            for image in _images(inner, tar / name, options, is_inner=True):
                path, offset = _under(stem_of(name), image.path), member.offset_data + image.offset
                found_inside.append(Member(f"{name}/{image.name}", path, offset, image.size, image.label))
    images = _labelled(images, notes, tar, options) if notes else images
    if all(image.label is None for image in images):  # unpacking keeps the last file of each name
        images = list({image.name: image for image in images}.values())
    return images + found_inside


def _opened(file: IO[bytes], tar: Path) -> tuple[tarfile.TarFile, list[tuple[str, tarfile.TarInfo]]]:
    if file.read(8).startswith(_COMPRESSED):
        raise UserError(
            f"{tar} is compressed, so its images cannot be read in shuffled order. Make it a plain .tar with gunzip or "
            "the like. If it is the whole dataset, set dataset.root to it."
        )
    file.seek(0)
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
        members = [(posixpath.normpath(member.name).lstrip("/"), member) for member in archive]
        file.seek(archive.offset)
        rest = file.read(_MOST_PADDING)
        # tarfile takes a missing or damaged header for the end, and would drop the images after it without a word.
        if not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING or rest.strip(b"\0"):
            raise ValueError(f"it breaks off at byte {archive.offset:,}")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise UserError(f"{tar} is cut short, damaged or not a tar file ({error}). Copy it again.") from None
    return archive, members


def _files(members: list[tuple[str, tarfile.TarInfo]], tar: Path) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each wanted file's name, and the member that has its content, which for a link is another one."""
    by_name = dict(members)
    for name, member in members:
        is_wanted = name.lower().endswith(EXTENSIONS + _NOTES + TAR_SUFFIXES) and not member.isdir()
        if is_wanted and not any(is_litter(part) for part in name.split("/") if part != ".."):
            if member.islnk() or member.issym():
                folder = posixpath.dirname(name) if member.issym() else ""
                member = by_name.get(posixpath.normpath(posixpath.join(folder, member.linkname)), member)
            if not member.isreg() or member.issparse():
                raise UserError(
                    f"{tar / name} is a link or a sparse file, whose content cannot be read in place. "
                    "Make the tar again with --dereference and without --sparse."
                )
            yield name, member


def _labelled(images: list[Member], notes: dict[str, deque[bytes]], tar: Path, options: DatasetOptions) -> list[Member]:
    """A sample's files share a key. WebDataset ends it at the first dot, but the last is used where that fits."""
    field = None if options.label_column is None else str(options.label_column)
    keys = [image.name.rpartition(".")[0] for image in images]
    if options.reader_version > 1 and not any(key + extension in notes for key in keys for extension in _NOTES):
        keys = [_AFTER_KEY.sub("", image.name) for image in images]
        notes = {_AFTER_KEY.sub("", name) + name[name.rindex(".") :]: queue for name, queue in notes.items()}
        firsts: dict[str, str] = {}
        for key, image in zip(keys, images, strict=True):
            if (first := firsts.setdefault(key, image.name)) != image.name and any(key + it in notes for it in _NOTES):
                raise UserError(f"{tar} has {first} and {image.name} for one label. Keep one image in each sample.")
    return [_with_label(image, key, notes, tar, field) for image, key in zip(images, keys, strict=True)]


def _with_label(image: Member, key: str, notes: dict[str, deque[bytes]], tar: Path, field: str | None) -> Member:
    """`field`, of the sample's .json file, holds the label in place of its .cls."""
    text, record = (queue.popleft() if (queue := notes.get(key + extension)) else None for extension in _NOTES)
    try:
        fields = json.loads(record) if record else {}
    except (ValueError, RecursionError):
        raise UserError(f"{tar / key}.json is not valid JSON. Correct it, or remove the sample.") from None
    fields = fields if isinstance(fields, dict) else {}
    if field is not None and fields and field not in fields:
        raise UserError(f"dataset.label_column={field} is no field of {tar / key}.json. {suggest(field, fields)}")
    if text is not None and field is None:
        lines = [line.strip() for line in read_lines(tar / f"{key}.cls", text) if line.strip()]
        if len(lines) > 1:
            raise UserError(f"{tar / key}.cls has {len(lines)} lines, but an image needs one class. Keep only that.")
        label: str | None = "".join(lines)
    elif isinstance(value := fields.get(field or "label"), list | dict):
        raise UserError(f"{tar / key}.json gives several classes, but an image needs one. Set dataset.label_column.")
    else:
        label = None if value is None else str(value)
    if label is None:
        return image
    # Making shards renames the images, and an image's name decides its place in the order and in the split.
    if isinstance(recorded := fields.get("filename"), str) and recorded.lower().endswith(EXTENSIONS):
        return image._replace(label=label, path=recorded.replace("\\", "/"))
    return image._replace(label=label, path=_IMAGENET_NAME.sub(r"\1.JPEG", image.path))
