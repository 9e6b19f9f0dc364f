"""Fits a new head to the starting weights' features, so that its first gradients do not undo what the body knows."""

import logging
import math
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from runner.data.source import Data
from runner.training.components import Components
from runner.training.engine import Engine
from runner.training.live import feed_for
from runner.utils.patterns import is_frozen
from runner.weights.fit import head_of, load_weights, with_head_for
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)

_IMAGES, _IMAGES_A_CLASS = 2000, 10  # whichever is more
_MOST_VALUES = 2**25  # images times classes; the fit holds several such tables
_PENALTIES = 10 ** torch.arange(-2, 2.1, 0.5)  # times the features' mean variance
_SCALES = 2 ** torch.arange(0, 7, 0.25)
_SMOOTHING = 0.05  # or a head that gets every image right would be infinitely sure


class Fit(NamedTuple):
    weight: Tensor
    bias: Tensor
    loss: float  # this and the share of wrong answers are on rows that were left out of the fit
    error: float


def with_fitted_head(parts: Components, data: Data, source: WeightsFile) -> tuple[WeightsFile, float]:
    """The weights, with a fitted head if the classes are new and it does better; and the error of such a head.

    The error says how well the weights know these images. It is 0 where no head can be fitted.
    """
    classes = parts.info.classes
    has_new_classes = not set(classes) <= set(source.classes or ())
    if not has_new_classes and parts.config.preset != "finetune":  # the only one whose rate depends on the error
        return source, 0.0
    model = parts.build_model()
    keys = head_of(model)
    heads: dict[str, Any] = {name: model.get_submodule(name) for name in (key.rpartition(".")[0] for key in keys)}
    is_bound = any(is_frozen(key, parts.config.frozen) or key in source.masks for key in keys)
    is_linear = heads and all(isinstance(head, nn.Linear) for head in heads.values())
    if is_bound or not is_linear or (source.architecture and not parts.base_architecture):
        return source, 0.0
    load_weights(model, with_head_for(classes, model, source)[0].tensors, replace_head=True)
    tensors, errors = {name: tensor.clone() for name, tensor in model.state_dict().items()}, []
    seen, labels = _pass_over_data(parts, data, model, heads)
    targets = (labels if labels.is_floating_point() else one_hot(labels, len(classes))).double()
    for name, (features, logits) in seen.items():
        if features.ndim != 2 or logits.shape != targets.shape or not features.isfinite().all():
            return source, 0.0
        fit = ridge_classifier(features.double(), targets, heads[name].bias is not None)
        errors.append(fit.error)
        if has_new_classes and fit.loss < cross_entropy(logits.double(), targets, label_smoothing=_SMOOTHING):
            fitted = {f"{name}.weight".lstrip("."): fit.weight, f"{name}.bias".lstrip("."): fit.bias}
            tensors |= {key: fitted[key].float().contiguous() for key in fitted if key in keys}
            log.info("Fitted the head (%s) to the features of %s images.", name, f"{len(labels):,}")
    return replace(source, tensors=tensors, classes=classes), min(errors, default=0.0)


def _pass_over_data(
    parts: Components, data: Data, model: nn.Module, heads: dict[str, nn.Module]
) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensor]:
    """Each head's inputs and outputs for the first training images, and their labels, from all ranks."""
    config, classes = parts.config, len(parts.info.classes)
    batch_size = math.ceil(config.batch_size / config.accumulate)
    images = min(max(_IMAGES, _IMAGES_A_CLASS * classes), _MOST_VALUES // classes)
    batches = min(math.ceil(images / batch_size), parts.facts().steps_per_epoch(batch_size))
    calls: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in heads}
    for name, head in heads.items():
        head.register_forward_hook(lambda _, given, out, kept=calls[name]: kept.append((given[0].cpu(), out.cpu())))
    engine = Engine(model, device=parts.device, precision=parts.precision, ranks=parts.ranks)
    labels = []
    loader = data.train_batches(feed_for(engine, batch_size, None), 0, 0, batches)
    with closing(engine), closing(loader), engine.evaluating() as forward:
        for batch in loader:
            forward(batch.inputs)
            labels.append(batch.targets.cpu())

    def joined(tensors: Any) -> Tensor:
        return torch.cat(parts.ranks.gather(torch.cat(tensors)))

    seen = {name: (*map(joined, zip(*kept, strict=True)),) for name, kept in calls.items() if kept}
    return seen, joined(labels)  # type: ignore[return-value]


def ridge_classifier(features: Tensor, targets: Tensor, has_bias: bool) -> Fit:
    """Ridge regression gives what each row would score had it been left out of the fit. Those scores choose the
    penalty, and the scale that turns the outputs into logits.
    """
    centre, prior = features.mean(0) * has_bias, targets.mean(0) * has_bias
    left, singular, right = torch.linalg.svd(features - centre, full_matrices=False)
    projected, variances = left.T @ (targets - prior), singular.square()

    def errors_left_out(penalty: Tensor) -> Tensor:
        kept = variances / (variances + penalty)
        leverage = left.square() @ kept + has_bias / len(features)
        return (targets - prior - left @ (kept[:, None] * projected)) / (1 - leverage[:, None])

    penalty = min(variances.mean() * _PENALTIES, key=lambda each: errors_left_out(each).square().sum())
    outputs = targets - errors_left_out(penalty)
    loss, scale = min((float(cross_entropy(it * outputs, targets, label_smoothing=_SMOOTHING)), it) for it in _SCALES)
    weight = scale * ((singular / (variances + penalty))[:, None] * projected).T @ right
    error = (outputs.argmax(1) != targets.argmax(1)).double().mean()
    return Fit(weight, scale * prior - weight @ centre, loss, float(error))
