"""torchvision's classifiers, fitted to the dataset."""

from typing import Any

import torchvision
from torch import nn

from runner.errors import UserError, suggest
from runner.extras import require_extra


def torchvision_model(
    name: str, input_shape: tuple[int, int, int] = (3, 224, 224), num_classes: int = 1000, **arguments: Any
) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UserError(f"model.name={name} is not a torchvision classifier. {suggest(name, known)}")
    channels, height, _ = input_shape
    if name.startswith("vit_"):
        arguments.setdefault("image_size", height)
    if name == "maxvit_t":
        arguments.setdefault("input_size", input_shape[1:])
    if name in ("googlenet", "inception_v3"):
        # The loss reads one output, so auxiliary heads would only cost time.
        arguments = {"aux_logits": False, "init_weights": True, **arguments}
    model = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    if channels != 3:
        _set_input_channels(model, channels)
    return model


def timm_model(name: str, input_shape: tuple[int, int, int] = (3, 224, 224), num_classes: int = 1000) -> nn.Module:
    require_extra("timm", "model=timm")
    import timm

    sized = {"img_size": input_shape[1:]} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
    return timm.create_model(name, num_classes=num_classes, in_chans=input_shape[0], **sized)


def _set_input_channels(model: nn.Module, channels: int) -> None:
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    spread = first.weight.std().item()
    first.in_channels = channels
    first.weight = nn.Parameter(first.weight.new_empty(first.out_channels, channels, *first.kernel_size))
    nn.init.normal_(first.weight, std=spread)
