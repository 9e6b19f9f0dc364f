"""The classifiers of torchvision and timm, fitted to the dataset. Nothing here needs a network."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torchvision
from torch import nn

from runner.errors import UserError, require_extra, suggest
from runner.models.options import TorchvisionOptions


def torchvision_model(
    name: str,
    input_shape: tuple[int, int, int] = (3, 224, 224),
    num_classes: int = 1000,
    options: TorchvisionOptions | None = None,
    **arguments: Any,
) -> nn.Module:
    """With `options.pretrained` it is the network that the published weights expect, but does not hold them."""
    name, pretrained = torchvision_architecture(name), bool(options and options.pretrained)
    channels, height, _ = input_shape
    if name.startswith("vit_"):
        arguments.setdefault("image_size", height)
    if name == "maxvit_t":
        arguments.setdefault("input_size", input_shape[1:])
    if name in ("googlenet", "inception_v3"):
        # The loss reads one output, so auxiliary heads would only cost time.
        arguments = {"aux_logits": False, "init_weights": True, "transform_input": pretrained, **arguments}
        if pretrained and channels != 3:
            raise UserError(f"The published {name} rescales three colours. Set dataset.channels=3.")
    model = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    if channels != 3:
        _set_input_channels(model, channels)
    return model


def torchvision_architecture(name: str) -> str:
    """`name` without the tag of its weights, as in resnet50.IMAGENET1K_V1."""
    architecture, known = name.partition(".")[0], torchvision.models.list_models(torchvision.models)
    if architecture not in known:
        raise UserError(f"model.name={name} is not a torchvision classifier. {suggest(architecture, known)}")
    return architecture


def timm_model(
    name: str, input_shape: tuple[int, int, int] = (3, 224, 224), num_classes: int = 1000, pretrained: bool = False
) -> nn.Module:
    """With `pretrained` it is the network that the published weights expect, but does not hold them."""
    name, arguments = timm_name(name), timm_arguments(name, input_shape)
    if pretrained and name.partition(".")[0] == "fbnetc_100":
        arguments["bn_eps"] = 1e-3  # timm sets this only as it downloads
    import timm

    # These ViTs can resample their position embeddings, and so take the smaller images of sparse=resolution.
    if is_vit := timm.models.is_model_in_modules(name, ["vision_transformer", "deit", "eva"]):
        arguments["dynamic_img_size"] = True
    try:
        model: Any = timm.create_model(name, num_classes=num_classes, **arguments)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UserError(
            f"timm cannot build {name} for {'x'.join(map(str, input_shape))} images ({error!r}). "
            f"Set dataset.image_size={timm_settings(name).input_size[1]}, which it was made for."
        ) from error
    if is_vit and any(side % model.patch_embed.feat_ratio() for side in input_shape[1:]):
        model.patch_embed.strict_img_size = True  # only then may pixels be left over beyond the last patch
    if is_vit and getattr(model, "rope", None) is not None:
        model.rope.get_embed = partial(_for_plain_numbers, model.rope.get_embed)
    return model


def _for_plain_numbers(get_embed: Callable[..., Any], shape: Sequence[Any]) -> Any:
    """The tracing ONNX exporter writes a wrong graph if EVA's rotary embedding is computed from traced sizes."""
    return get_embed(shape=[int(side) for side in shape])


def timm_name(name: str) -> str:
    """Today's name of a model that timm may have renamed."""
    require_extra("timm", "model=timm")
    import timm

    architecture, dot, tag = name.partition(".")
    current = timm.models.get_deprecated_models().get(architecture, architecture)
    # A hub address would need the network each time that the model is built, as on resume.
    if not current or not timm.is_model(current):
        nearest = suggest(name.rpartition("/")[2], [*timm.list_models(), *timm.list_pretrained()])
        raise UserError(f"model.name={name} is not among timm's models. {nearest or 'timm.list_models() has them.'}")
    return current.partition(".")[0] + dot + tag if tag else current


def timm_settings(name: str) -> Any:
    """What timm records of the model and its published weights."""
    name = timm_name(name)
    import timm

    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(f"timm has no weights named {name}. {suggest(name, tagged)}") from None


def timm_arguments(name: str, input_shape: tuple[int, ...]) -> dict[str, Any]:
    channels, height, width = input_shape
    size = {"img_size": height if height == width else (height, width)}
    return {"in_chans": channels} | (size if timm_settings(name).fixed_input_size else {})


def first_convolution(model: nn.Module) -> nn.Conv2d:
    return next(module for module in model.modules() if isinstance(module, nn.Conv2d))


def _set_input_channels(model: nn.Module, channels: int) -> None:
    first = first_convolution(model)
    spread = first.weight.std().item()
    first.in_channels = channels
    first.weight = nn.Parameter(first.weight.new_empty(first.out_channels, channels, *first.kernel_size))
    nn.init.normal_(first.weight, std=spread)
