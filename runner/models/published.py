"""`model.pretrained`: the weights that timm and torchvision publish, and the images that those expect."""

import logging
import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from runner.errors import UserError, first_line, suggest
from runner.models.zoo import first_convolution, timm_arguments, timm_name, timm_settings, torchvision_architecture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]  # height, width
    cropped_share: float  # of the resized image's side
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_mode: str = "center"

    def resize_for(self, height: int) -> int:
        return math.floor(round(height / self.cropped_share, 6))

    def scaling_for(self, channels: int) -> dict[str, list[float]]:
        return {
            key: list(values) if len(values) == channels else [round(statistics.fmean(values), 4)]
            for key, values in (("mean", self.mean), ("std", self.std))
        }


def published_preprocessing(library: str, name: str) -> Preprocessing:
    """From the library's own records, with no download."""
    if library == "timm":
        if not (it := timm_settings(name)).has_weights:
            raise UserError(f"timm publishes no weights for {name}. Choose another, or set model.pretrained=false.")
        mode = "pad" if it.crop_mode == "center" and it.crop_pct > 1 else it.crop_mode
        return Preprocessing(it.input_size[1:], it.crop_pct, it.interpolation, it.mean, it.std, mode)
    it = _torchvision_weights(name).transforms()
    side = it.crop_size[0]
    return Preprocessing((side, side), side / it.resize_size[0], it.interpolation.value, it.mean, it.std)


def imagenet_names() -> list[str]:
    """In the order of a published model's outputs."""
    return torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]


def published_weights(library: str, name: str, input_shape: tuple[int, ...]) -> dict[str, Tensor]:
    """With the publisher's head, for such images. The library downloads them once, into its own cache."""
    log.info("Reading the published weights of %s", name)
    try:
        with torch.random.fork_rng(devices=[]):
            return dict((_from_timm if library == "timm" else _from_torchvision)(name, input_shape).state_dict())
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the libraries' clients raise many types
        cause = first_line(error)
        raise UserError(
            f"Could not get the published weights of {name}: {cause}. Check the network, or fetch their file on "
            "another machine and add weights=FILE."
        ) from error


def _from_timm(name: str, input_shape: tuple[int, ...]) -> nn.Module:
    import timm

    return timm.create_model(timm_name(name), pretrained=True, **timm_arguments(name, input_shape))


def _from_torchvision(name: str, input_shape: tuple[int, ...]) -> nn.Module:
    model = torchvision.models.get_model(torchvision_architecture(name), weights=_torchvision_weights(name))
    if (channels := input_shape[0]) != 3:
        first = first_convolution(model)
        first.weight.data = _for_channels(first.weight.data, channels)
    return model


def for_grey_images(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Published weights from a file, whose first layer is the one that takes three channels."""
    stems = [name for name, tensor in tensors.items() if tensor.ndim == 4 and tensor.shape[1] == 3]
    return tensors | {name: _for_channels(tensors[name], 1) for name in stems if len(stems) == 1}


def _for_channels(weight: Tensor, channels: int) -> Tensor:
    """A grey image then gets the answer that its copy in three channels would."""
    return weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def _torchvision_weights(name: str) -> Any:
    architecture = torchvision_architecture(name)
    by_tag, tag = torchvision.models.get_model_weights(architecture).__members__, name.partition(".")[2] or "DEFAULT"
    if tag not in by_tag:
        tagged = [f"{architecture}.{each}" for each in by_tag]
        raise UserError(f"torchvision has no weights named {name}. {suggest(name, tagged)}")
    return by_tag[tag]
