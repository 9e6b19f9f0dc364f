"""The `dataset` group's options."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from annotated_types import Interval

from runner.bounds import Count, NonNegative, Positive, PositiveInt, Probability, Scale, Share
from runner.errors import UserError

Interpolation = Literal["bilinear", "bicubic", "nearest"]
Side = Annotated[int, Interval(ge=1, le=8192)]


@dataclass(frozen=True)
class AugmentOptions:
    """What happens to training images, in this order."""

    crop: Literal["none", "padded", "resized"] = "none"
    padding: Annotated[int, Interval(ge=0, le=1024)] = 4  # crop=padded: black pixels on each side
    min_area: Scale = 0.08  # crop=resized: the smallest part of the image that a crop covers
    flip: bool = False
    trivial_augment: bool = False
    erasing: Probability = 0.0
    mixup: NonNegative = 0.0  # the alpha of each; with both, every batch gets one of the two
    cutmix: NonNegative = 0.0
    repeats: PositiveInt = 1  # repeated augmentation: copies of an image in a batch
    ramp_epochs: NonNegative = 0.0  # all but flips and repeats rise from nothing over so many epochs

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
    root: str | None = None
    download: bool = True
    val_labels: str | None = None  # a label file for a flat validation folder; unset: looked for
    val_fraction: Share = 0.0
    skip_unreadable: bool = False
    hold_mb: Count = 2048  # a split that decodes to at most this much is held in memory

    image_size: Side | None = None  # what the model sees; unset: the images' own size, or 224 for folders
    train_size: Side | None = None  # the training crop; unset: image_size
    resize: Side | None = None  # the shorter side before the centre crop; unset: see `resize_for`
    interpolation: Interpolation = "bilinear"
    channels: PositiveInt | None = None
    mean: float | tuple[float, ...] = 0.0
    std: Positive | tuple[Positive, ...] = 1.0

    # These define `synthetic`. For the others they stand in for the disk in mode=plan, and must agree with it.
    num_classes: PositiveInt | None = None
    train_samples: PositiveInt | None = None
    val_samples: PositiveInt | None = None

    augment: AugmentOptions = field(default_factory=AugmentOptions)

    def __post_init__(self) -> None:
        if self.root is not None and self.kind in ("sample", "synthetic"):
            raise UserError(
                f"dataset={self.kind} reads no files, so dataset.root has no effect. "
                "Choose the dataset that is in that folder, such as dataset=folder."
            )
        if self.val_labels is not None and self.kind not in ("folder", "imagenet"):
            raise UserError("dataset.val_labels applies to dataset=folder and dataset=imagenet only.")
        if self.channels not in (None, 1, 3) and self.kind not in ("synthetic", "custom"):
            raise UserError(f"dataset.channels must be 1 (grey) or 3 (colour), not {self.channels}.")
        if self.resize is not None and self.image_size is not None and self.resize < self.image_size:
            raise UserError(
                f"dataset.resize={self.resize} is smaller than dataset.image_size={self.image_size}, "
                "which is cropped from it. Raise dataset.resize, or set it to null."
            )

    def resize_for(self, image_size: int) -> int:
        """A model trained on zoomed-in crops is scored on the central 7/8, as in 256/224."""
        if self.resize is not None:
            return max(self.resize, image_size)
        return image_size * 8 // 7 if self.augment.crop == "resized" else image_size

    def paths(self) -> dict[str, str]:
        """The path-valued fields that are set."""
        return {name: path for name in ("root", "val_labels") if (path := getattr(self, name)) is not None}
