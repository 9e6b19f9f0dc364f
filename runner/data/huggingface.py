"""Whatever Hugging Face's `datasets` library loads, with the images left to our own decoder."""

import logging
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.cache import Entry, cached, digest, stamp
from runner.data.decoding import UnreadableImageError
from runner.data.folders.layout import Location, role_of
from runner.data.folders.listing import FolderListing, Listing, arrange, has_images
from runner.data.folders.reader import corpus_of, label_splits, read_folders
from runner.data.images import Corpus, DataRequest
from runner.data.options import DatasetOptions, FolderOptions, HuggingFaceOptions
from runner.errors import UserError, require_extra, suggest

log = logging.getLogger(__name__)

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class", "target", "category")
_SAVED_MARKERS = ("dataset_dict.json", "state.json")  # of save_to_disk


class RowListing(Listing):
    """The images in one split. Its table is mapped from disk, so workers share it and reopen it if they are spawned."""

    cure = "Check dataset.train_split and dataset.label_column"

    def __init__(self, dataset: Any, where: Path, options: HuggingFaceOptions) -> None:
        image, label = _image_column(dataset, where, options), _label_column(dataset, where, options)
        self._images = dataset.select_columns([image]).with_format("arrow")
        self._folder = options.local or Path()
        files = [file["filename"] for file in dataset.cache_files]
        listed = getattr(dataset.features[label], "names", [])

        def build() -> Entry:
            cells = dataset.select_columns([label]).with_format("arrow")[:][label].to_pylist()
            labels = [None if cell is None else str(cell) for cell in cells]
            return arrange([path.replace("\\", "/") for path in self._file_names()], labels, listed, where, {})

        version = files, list(map(stamp, files)), image, label, listed
        super().__init__(where, Path(files[0]), cached("rows", Path(files[0]), version, build))
        log.info("%s: the images come from the column %s, and their classes from %s.", where, image, label)

    def path(self, index: int) -> str:
        name = self.name(index)
        return f"{self.root}, row {self._entry['order'][index]}" + f" ({name})" * bool(name)

    def content(self, index: int) -> bytes:
        cell = self._cell(int(self._entry["order"][index]))
        try:
            return (self._folder / cell).read_bytes() if isinstance(cell, str) else cell
        except OSError as error:
            raise UnreadableImageError(self.path(index), f"{error.strerror}: {error.filename}") from None

    def version(self, rows: np.ndarray) -> object:
        if not isinstance(self._cell(0), str):
            return super().version(rows)
        # The table only names the files, and stays the same when one of them changes.
        names = self._file_names()
        return digest((names[row], stamp(self._folder / names[row])) for row in self._entry["order"][rows].tolist())

    def _cell(self, row: int) -> bytes | str:
        """The file's content, or else its path."""
        cell = self._images[row].column(0)[0].as_py()
        return (cell["bytes"] or cell.get("path") if isinstance(cell, dict) else cell) or b""

    def _file_names(self) -> list[str]:
        table = self._images[:].flatten()
        paths = (column for column in table.columns if str(column.type) in ("string", "large_string"))
        names = next((column.to_pylist() for column in paths), [None] * len(table))
        return [name or "" for name in names]


def read_huggingface(options: HuggingFaceOptions, request: DataRequest) -> Corpus:
    if options.name is None:
        raise UserError("dataset=huggingface needs dataset.name=NAME, a dataset on the hub or a folder that holds one.")
    folder = options.local if options.local and options.local.is_dir() and has_images(options.local) else None
    if folder and _is_plain(folder, options):
        shared = {field.name: getattr(options, field.name) for field in fields(DatasetOptions)}
        shared.update(kind="folder", labels_from="auto")
        return read_folders(folder, replace(request, options=FolderOptions(**shared)))
    splits = _load(options.name, options)
    if folder and (files := len(FolderListing(folder, {}))) > (rows := sum(map(len, splits.values()))):
        log.warning("The library takes only %d of the %d images in %s. Try dataset=folder.", rows, files, folder)

    def listing(split: str) -> RowListing:
        return RowListing(splits[split], Path(f"{options.name} [{split}]"), options)

    held_out = None
    for split in _splits_for(("val", "test"), "val_split", options.val_split, options.train_split, list(splits)):
        # A competition's test split may lack the column of labels.
        is_whole = options.val_split or {*splits[split].features} >= {*splits.get("train", splits[split]).features}
        if (is_whole or role_of(Path(split)) != "test") and len(splits[split]) and (scored := listing(split)).classes:
            held_out = Location(split, [], lambda scored=scored: scored)  # type: ignore[misc]
            break
        if options.val_split is not None:
            raise UserError(f"The {split} split of {options.name} has no labels. Choose another dataset.val_split.")
        log.info("The images in the %s split have no labels and are not used.", split)
    found = _splits_for(("train",), "train_split", options.train_split, options.val_split, list(splits))
    train = Location(found[0], [], partial(listing, found[0])) if found and len(splits[found[0]]) else None
    if train is None and (request.need_train or held_out is None):
        raise UserError(
            f"{options.name} has no training split with images, among: {', '.join(splits)}. "
            "Name the splits with dataset.train_split and dataset.val_split."
        )
    for split in sorted(splits.keys() - {where.name for where in (train, held_out) if where}):
        log.info("The %s rows of the %s split neither train nor validate.", f"{len(splits[split]):,}", split)
    return corpus_of(label_splits(train, held_out, request), request)


def _is_plain(folder: Path, options: HuggingFaceOptions) -> bool:
    """Whether it has only images, which the library would divide by any `train` or `test` among their names."""
    card, patterns = folder / "README.md", ("metadata.*", "*.parquet", "*.arrow")
    is_described = card.is_file() and b"\nconfigs:" in card.read_bytes()
    has_tables = any(any(folder.glob(depth + pattern)) for depth in ("", "*/", "*/*/") for pattern in patterns)
    is_chosen = options.subset or options.train_split or options.val_split or options.image_column
    return options.reader_version > 1 and not (is_described or has_tables or is_chosen)


def _load(name: str, options: HuggingFaceOptions) -> dict[str, Any]:
    """The splits by name."""
    require_extra("datasets", "dataset=huggingface")
    local = options.local
    if local is None and (name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1):
        raise UserError(f"dataset.name: {name} does not exist. Give a folder, or a name on the hub as OWNER/NAME.")
    if local is not None and local.is_file() and local.suffix.lower() != ".parquet":
        raise UserError(f"dataset.name is the file {local}. Name the dataset's folder, or a .parquet file.")
    is_saved = local is not None and any((local / marker).is_file() for marker in _SAVED_MARKERS)
    if local is not None and not is_saved and re.search(r"[*?[]", str(local.resolve())):
        raise UserError(f"The datasets library would take the [, * or ? in {local.resolve()} for a pattern. Rename it.")
    try:
        import datasets
    except ImportError as error:
        cure = " Run: pip install 'pyarrow<26'" if "pyarrow requires NumPy" in str(error) else ""
        raise UserError(f"The datasets library is installed, but does not load: {error}.{cure}") from error
    # The library has no argument for it, and reads its environment variable only once.
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or local is not None or not options.download
    try:
        if local is not None and local.is_file():
            loaded = datasets.load_dataset("parquet", data_files=str(local))
        elif is_saved:
            loaded = datasets.load_from_disk(str(local), keep_in_memory=False)
        else:
            loaded = datasets.load_dataset(str(local or name), options.subset)
    except Exception as error:  # from the network, the disk, or the reader of any format
        reason = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".") or type(error).__name__
        if local is not None:
            cure = "Check that its files are complete; dataset.subset chooses among several configurations."
        elif options.download:
            cure = "No folder has that name. Check it and the network, and run `hf auth login` for a gated dataset."
        else:
            cure = "No folder has that name, it is not in the library's cache, and dataset.download is false."
        raise UserError(f"Cannot load the dataset {name} ({reason}). {cure}") from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    return {str(split): rows for split, rows in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}


def _splits_for(roles: Sequence[str], key: str, chosen: str | None, taken: str | None, splits: list[str]) -> list[str]:
    """In order of preference."""
    if chosen is not None and chosen not in splits:
        raise UserError(f"dataset.{key}={chosen} is not one of the dataset's splits. {suggest(chosen, splits)}")
    found = [split for role in roles for split in splits if role_of(Path(split)) == role and split != taken]
    return found if chosen is None else [chosen]


def _image_column(dataset: Any, where: Path, options: HuggingFaceOptions) -> str:
    from datasets import Image

    def holds_files(feature: Any) -> bool:
        is_pair = isinstance(feature, dict) and "bytes" in feature  # an Image, in parquet that another tool wrote
        return isinstance(feature, Image) or is_pair or "binary" in str(getattr(feature, "dtype", ""))

    typed = [name for name, feature in dataset.features.items() if holds_files(feature)]
    column = _column(dataset, where, "image_column", options.image_column, typed, _IMAGE_COLUMNS)
    if column is None or not (column in typed or "string" in str(getattr(dataset.features[column], "dtype", ""))):
        raise UserError(
            f"{where} has no image files in {column or 'any of its columns'}. Set dataset.image_column to a column of "
            f"images, their bytes or their paths. It has: {', '.join(dataset.features)}."
        )
    return column


def _label_column(dataset: Any, where: Path, options: HuggingFaceOptions) -> str:
    from datasets import ClassLabel, Value

    features = dataset.features
    typed = [name for name, feature in features.items() if isinstance(feature, ClassLabel)]
    dtypes = {name: feature.dtype for name, feature in features.items() if isinstance(feature, Value)}
    plain = [name for name, dtype in dtypes.items() if re.search("int|string|bool|null", dtype)]
    # `label` goes first whatever it holds, so that no other column is trained on in its place.
    headed = [name for name in features if name.casefold() in ("label", "labels") and options.reader_version > 1]
    column = _column(dataset, where, "label_column", options.label_column, headed or typed, _LABEL_COLUMNS)
    if column is None or column not in typed + plain:
        raise UserError(
            f"{where} has no single class for each image in {column or 'any of its columns'}. Set dataset.label_column "
            f"to a column of class names or whole numbers. It has: {', '.join(dataset.features)}."
        )
    return column


def _column(
    dataset: Any, where: Path, key: str, chosen: str | int | None, typed: list[str], usual: Sequence[str]
) -> str | None:
    """The chosen one, or else the only one of the right type, or else the one with a usual name."""
    columns = list(dataset.features)
    if chosen is not None:
        column = dict(enumerate(columns, start=1)).get(chosen) if isinstance(chosen, int) else chosen
        if column not in columns:
            raise UserError(f"dataset.{key}={chosen} is no column of {where}. {suggest(chosen, columns)}")
        return column
    named = [column for name in usual for column in typed or columns if column.casefold() == name]
    if len(typed) > 1 and not named:
        raise UserError(f"{where} has the columns {', '.join(typed)}. Choose one with dataset.{key}.")
    return next(iter(named or typed), None)
