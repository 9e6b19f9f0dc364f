"""The `dataset` group's options."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import Positive, PositiveInt, Probability, Resumable, Scale, Share

Interpolation = Literal["bilinear", "bicubic", "nearest"]
CropMode = Literal["center", "pad", "squash", "border"]
MOST_CLASSES = 1_000_000
# A user's own dataset may have arguments of these names.
_HUGGINGFACE_KEYS = ("label_column", "split_by", "pixels", "white_level")
FOLDER_KEYS = (*_HUGGINGFACE_KEYS, "train_labels", "labels_from", "reader_version")
Side = Annotated[int, Interval(ge=1, le=8192)]
Alpha = Annotated[float, Interval(ge=0, le=1000)]
SampleCount = Annotated[int, Interval(ge=1, le=100_000_000)]


@dataclass(frozen=True)
class AugmentOptions:
    """What happens to training images, in this order."""

    crop: Literal["none", "padded", "resized"] = "none"
    padding: Annotated[int, Interval(ge=0, le=1024)] = 4  # crop=padded: black pixels on each side
    min_area: Scale = 0.08  # crop=resized: the smallest part of the image that a crop covers
    flip: bool = False
    trivial_augment: bool = False
    erasing: Probability = 0.0
    mixup: Alpha = 0.0  # the alpha of each; with both, every batch gets one of the two
    cutmix: Alpha = 0.0
    repeats: Annotated[int, Interval(ge=1, le=1024)] = 1  # repeated augmentation: copies of an image in a batch
    # All but flips and repeats rise from nothing over so many epochs.
    ramp_epochs: Annotated[float, Interval(ge=0, le=1_000_000)] = 0.0

    def in_epoch(self, epoch: int) -> "AugmentOptions":
        """As far as the ramp has come when that epoch (from 0) begins. `trivial_augment` starts halfway."""
        if epoch >= self.ramp_epochs:
            return self
        strength = epoch / self.ramp_epochs
        return replace(
            self,
            padding=round(strength * self.padding),
            min_area=1 - strength * (1 - self.min_area),
            trivial_augment=self.trivial_augment and strength >= 0.5,
            erasing=strength * self.erasing,
            mixup=strength * self.mixup,
            cutmix=strength * self.cutmix,
        )


@dataclass(frozen=True)
class DatasetOptions:
    kind: str = "sample"
    root: Resumable[str | None] = None
    download: bool = True
    train_labels: Resumable[str | None] = None  # a table of classes, or a list of images; unset: looked for
    label_column: PositiveInt | str | None = None  # of such tables: a heading, or a number from 1
    val_labels: Resumable[str | None] = None  # a label file for a flat validation folder; unset: looked for
    val_fraction: Share = 0.0
    skip_unreadable: Resumable[bool] = False
    hold_mb: Annotated[int, Interval(ge=0, le=2**30)] = 2048  # a split that decodes to at most this is held in memory

    # A published dataset that lies in class folders is read in the plainest way. FolderOptions is for a user's own.
    labels_from: Literal["auto", "folders", "file_names"] = "folders"
    split_by: Literal["name", "position"] = "position"
    pixels: Literal["seen", "stored"] = "stored"  # seen: upright, on a plain ground, 16 bits scaled to white_level
    white_level: Annotated[int, Interval(ge=1, le=2**31 - 1)] | None = None  # unset: the model's, or else measured
    reader_version: Literal[1, 2] = 2  # stored runs of formats 1 and 2 have 1, which keeps their images and split

    image_size: Side | tuple[Side, ...] | None = None  # a side, or height and width; unset: the images' own, or 224
    train_size: Side | None = None  # the training crop's height; unset: image_size
    resize: Side | None = None  # the shorter side (or height) before the centre crop; unset: see `resize_for`
    # How an image is scaled to `resize`. center: its shorter side; pad: likewise, and black fills what is then missing;
    # squash: both sides; border: its longer side, and the mean colour fills the rest.
    crop_mode: CropMode = "center"
    interpolation: Interpolation = "bilinear"
    channels: Annotated[int, Interval(ge=1, le=4096)] | None = None
    mean: float | tuple[float, ...] = 0.0
    std: Positive | tuple[Positive, ...] = 1.0

    # These define `synthetic`. For the others they stand in for the disk in mode=plan, and must agree with it.
    num_classes: Annotated[int, Interval(ge=1, le=MOST_CLASSES)] | None = None
    train_samples: SampleCount | None = None
    val_samples: SampleCount | None = None

    augment: AugmentOptions = field(default_factory=AugmentOptions)

    def __post_init__(self) -> None:
        if self.root is not None and self.kind in ("sample", "synthetic"):
            raise UserError(
                f"dataset={self.kind} reads no files, so dataset.root has no effect. "
                "Choose the dataset that is in that folder, such as dataset=folder."
            )
        for key in (*_HUGGINGFACE_KEYS, "train_labels", "labels_from", "val_labels"):
            kinds = ("folder", "imagenet") + ("huggingface",) * (key in _HUGGINGFACE_KEYS)
            if getattr(self, key) != getattr(DatasetOptions, key) and self.kind not in kinds:
                raise UserError(f"dataset.{key} applies to {' and '.join(f'dataset={kind}' for kind in kinds)} only.")
        if self.train_labels is not None and self.labels_from == "file_names":
            raise UserError("dataset.train_labels and dataset.labels_from=file_names both give the classes. Keep one.")
        if self.white_level is not None and self.pixels == "stored":
            raise UserError("dataset.white_level has no effect with dataset.pixels=stored. Add dataset.pixels=seen.")
        if isinstance(self.image_size, tuple) and len(self.image_size) != 2:
            raise UserError("dataset.image_size must be one number, or a height and a width as in [16,64].")
        if self.channels not in (None, 1, 3) and self.kind not in ("synthetic", "custom"):
            raise UserError(f"dataset.channels must be 1 (grey) or 3 (colour), not {self.channels}.")
        if self.size is not None:
            self.check_resize(self.size[0])

    def check_resize(self, height: int) -> None:
        if self.resize is not None and self.resize < self.resize_for(height):
            raise UserError(
                f"dataset.resize={self.resize} is smaller than dataset.image_size={height}, "
                "which is cropped from it. Raise dataset.resize, or set it to null."
            )

    @property
    def size(self) -> tuple[int, int] | None:
        """`image_size` as a height and a width."""
        size = self.image_size
        return None if size is None else (size, size) if isinstance(size, int) else (size[0], size[1])

    def resize_for(self, image_size: int) -> int:
        """A model trained on zoomed-in crops is scored on the central 7/8, as in 256/224."""
        if self.resize is not None:
            return max(self.resize, image_size) if self.crop_mode == "center" else self.resize
        return image_size * 8 // 7 if self.augment.crop == "resized" else image_size

    def by_channel(self, key: str, channels: int) -> list[float]:
        """`mean` or `std`, with a value for each."""
        values = list(given) if isinstance(given := getattr(self, key), tuple | list) else [given]
        if len(values) not in (1, channels):
            raise UserError(
                f"dataset.{key} has {len(values)} values for images with {channels} channel(s). "
                "Give one value, or one for each channel."
            )
        return values * (channels // len(values))

    def paths(self) -> dict[str, str]:
        """The path-valued fields that are set."""
        names = ("root", "train_labels", "val_labels")
        return {name: path for name in names if (path := getattr(self, name)) is not None}


@dataclass(frozen=True)
class FolderOptions(DatasetOptions):
    kind: str = "folder"
    labels_from: Literal["auto", "folders", "file_names"] = "auto"  # auto: class folders, a table or split lists
    split_by: Literal["name", "position"] = "name"
    pixels: Literal["seen", "stored"] = "seen"


@dataclass(frozen=True)
class HuggingFaceOptions(DatasetOptions):
    kind: str = "huggingface"
    split_by: Literal["name", "position"] = "name"
    pixels: Literal["seen", "stored"] = "seen"
    name: Resumable[str | None] = None  # on the hub, or a folder
    subset: str | None = None
    train_split: str | None = None  # unset: looked for, like the next two and label_column
    val_split: str | None = None
    image_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.root is not None:
            raise UserError("dataset=huggingface takes its folder as dataset.name=FOLDER. Leave dataset.root out.")
        if self.train_split is not None and self.train_split == self.val_split:
            raise UserError(
                f"dataset.train_split and dataset.val_split are both {self.train_split}. To validate on a part of it, "
                "leave dataset.val_split out and set dataset.val_fraction."
            )

    @property
    def local(self) -> Path | None:
        """What `name` names on this machine. A folder goes before a dataset of that name on the hub."""
        return path if self.name and (path := Path(self.name).expanduser()).exists() else None

    def paths(self) -> dict[str, str]:
        return {"name": str(self.local)} if self.local else {}
