"""Where each image lies in a tar file, and what the file says of its class."""

import json
import posixpath
import re
import tarfile
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from runner.data.decoding import EXTENSIONS, UNSUPPORTED_EXTENSIONS
from runner.data.folders.index import is_litter
from runner.data.folders.layout import TAR_SUFFIXES
from runner.data.folders.tables import lines_of
from runner.data.folders.tar_layout import stem_of
from runner.errors import UserError, suggest

_COMPRESSIONS = {b"\x1f\x8b": "gunzip", b"BZh9": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}
_IMAGES = EXTENSIONS + UNSUPPORTED_EXTENSIONS
_NOTES = (".cls", ".json")
_MOST_PADDING = 2**21  # after the last member; tar's largest usual record is 1 MiB
_LONGEST_NOTE = 2**24
_IMAGENET_NAME = re.compile(r"\b(n\d{8}_\d+|ILSVRC2012_val_\d{8})\.jpe?g$")
_PLAIN = re.compile(rb"\s*([!-~]+(?: [!-~]+)*)\s*")


class Member(NamedTuple):
    name: str  # in the tar, after that of any inner tar
    path: str  # as it would be once unpacked
    offset: int
    size: int
    label: str | None = None  # None without a file for it


def images_in(tar: Path, field: str | None) -> list[Member]:
    """With those of the tars inside it. `field`, of each image's .json file, holds the label in place of its .cls."""
    with tar.open("rb") as file:
        return _images(file, tar, field, is_inner=False)


def under(folder: str, path: str) -> str:
    """A class's tar may hold that class's folder, or only what was in it."""
    return f"{folder}/{path.removeprefix(posixpath.basename(folder) + '/')}"


def _images(file: IO[bytes], tar: Path, field: str | None, is_inner: bool) -> list[Member]:
    images: list[Member] = []
    found_inside: list[Member] = []
    # A queue for each name, since a shard may use a key again for a later sample.
    notes: dict[str, deque[bytes]] = defaultdict(deque)
    archive = _opened(file, tar)
    for name, member in _files(archive, file, tar):
        stem, _, extension = name.rpartition(".")
        if name.lower().endswith(_IMAGES):
            images.append(Member(name, name, member.offset_data, member.size))
        elif name.lower().endswith(_NOTES) and member.size <= _LONGEST_NOTE:
            file.seek(member.offset_data)
            notes[f"{stem}.{extension.lower()}"].append(file.read(member.size))
        elif name.lower().endswith(TAR_SUFFIXES) and not is_inner and (inner := archive.extractfile(member)):
            for image in _images(inner, tar / name, field, is_inner=True):
                path, offset = under(stem_of(name), image.path), member.offset_data + image.offset
                found_inside.append(Member(f"{name}/{image.name}", path, offset, image.size, image.label))
    images = [_with_notes(image, notes, tar, field) for image in images] if notes else images
    if all(image.label is None for image in images):  # unpacking keeps the last file of each name
        images = list({image.name: image for image in images}.values())
    return images + found_inside


def _opened(file: IO[bytes], tar: Path) -> tarfile.TarFile:
    start = file.read(8)
    file.seek(0)
    for magic, program in _COMPRESSIONS.items():
        if start.startswith(magic):
            raise UserError(
                f"{tar} is compressed, so its images cannot be read in shuffled order. Make it a plain .tar with "
                f"{program}, or unpack it."
            )
    with _explained(tar):
        return tarfile.TarFile(fileobj=file, encoding="utf-8")


def _files(archive: tarfile.TarFile, file: IO[bytes], tar: Path) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each wanted file's name, and the member that has its content, which for a link is another one."""
    with _explained(tar):
        members = [(posixpath.normpath(member.name).lstrip("/"), member) for member in archive]
        file.seek(archive.offset)
        rest = file.read(_MOST_PADDING)
    # tarfile takes a missing or damaged header for the end, and so would drop the images after it without a word.
    if not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING or rest.strip(b"\0"):
        raise _damaged(tar, f"it breaks off at byte {archive.offset:,}")
    by_name = dict(members)
    for name, member in members:
        is_wanted = name.lower().endswith(_IMAGES + _NOTES + TAR_SUFFIXES) and not member.isdir()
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


def _with_notes(image: Member, notes: dict[str, deque[bytes]], tar: Path, field: str | None) -> Member:
    """WebDataset gives a sample's files one name, and each its own extension."""
    key = image.name.rpartition(".")[0]
    text, record = (queue.popleft() if (queue := notes.get(key + extension)) else None for extension in _NOTES)
    try:
        fields = json.loads(record) if record else {}
    except (ValueError, RecursionError):
        raise UserError(f"{tar / key}.json is not valid JSON. Correct it, or remove the sample.") from None
    fields = fields if isinstance(fields, dict) else {}
    if field is not None and fields and field not in fields:
        raise UserError(f"dataset.label_column={field} is no field of {tar / key}.json. {suggest(field, fields)}")
    if text is not None and field is None:
        # Nearly all are plain ASCII, and a million are too many to examine for their encoding.
        label = plain[1].decode() if (plain := _PLAIN.fullmatch(text)) else _label_in(text, tar / f"{key}.cls")
    elif isinstance(value := fields.get(field or "label"), list | dict):
        raise UserError(f"{tar / key}.json gives several classes, but an image needs one. Set dataset.label_column.")
    else:
        label = None if value is None else str(value)
    return image if label is None else image._replace(label=label, path=_original_path(image, fields.get("filename")))


def _original_path(image: Member, recorded: object) -> str:
    """Making shards renames the images, and an image's name decides its place in the order and in the split."""
    if isinstance(recorded, str) and recorded.lower().endswith(EXTENSIONS):
        return recorded.replace("\\", "/")
    return _IMAGENET_NAME.sub(r"\1.JPEG", image.path)


def _label_in(text: bytes, source: Path) -> str:
    lines = [line.strip() for line in lines_of(text, source) if line.strip()]
    if len(lines) > 1:
        raise UserError(f"{source} has {len(lines)} lines, but an image needs one class. Keep only that.")
    return "".join(lines)


@contextmanager
def _explained(tar: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise _damaged(tar, str(error)) from None


def _damaged(tar: Path, reason: str) -> UserError:
    return UserError(f"{tar} is cut short, damaged or not a tar file ({reason}). Download or copy it again.")
