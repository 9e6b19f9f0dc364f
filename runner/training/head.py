"""Fits a new head to the starting weights' features, so that its first gradients do not undo what the body knows."""

import logging
import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from runner.data.source import Data
from runner.sparse.stages import ModelState
from runner.training.components import Components
from runner.training.engine import Engine
from runner.training.live import feed_for
from runner.utils.patterns import is_frozen
from runner.weights.fit import head_of, load_state

log = logging.getLogger(__name__)

_IMAGES, _IMAGES_A_CLASS = 2000, 10  # whichever is more
_MOST_VALUES = 2**25  # images times classes; the fit holds several such tables
_PENALTIES = 10 ** torch.arange(-2, 2.1, 0.5)  # times the features' mean variance
_SCALES = 2 ** torch.arange(0, 7, 0.25)
_SMOOTHING = 0.05  # or a head that gets every image right would be infinitely sure


def fit_head(parts: Components, data: Data, start: ModelState) -> bool:
    """Replaces the head in `start` where a fitted one does better. Returns whether the model now has a useful one."""
    model, classes = parts.model_of(start.architecture), len(parts.info.classes)
    load_state(model, start.weights)
    keys = head_of(model)
    heads: dict[str, Any] = {name: model.get_submodule(name) for name in (key.rpartition(".")[0] for key in keys)}
    is_bound = any(is_frozen(key, parts.config.frozen) or key in start.masks for key in keys)
    if is_bound or not heads or not all(isinstance(head, nn.Linear) for head in heads.values()):
        return False
    seen, labels = _pass_over_data(parts, data, model, heads)
    targets = (labels if labels.is_floating_point() else one_hot(labels, classes)).double()
    for name, (features, logits) in seen.items():
        if features.ndim != 2 or logits.shape != targets.shape or not features.isfinite().all():
            return False
        weight, bias, loss = ridge_classifier(features.double(), targets, heads[name].bias is not None)
        if loss < cross_entropy(logits.double(), targets, label_smoothing=_SMOOTHING):
            fitted = {f"{name}.weight".lstrip("."): weight, f"{name}.bias".lstrip("."): bias}
            start.weights = start.weights | {key: fitted[key].float().contiguous() for key in fitted if key in keys}
            log.info(
                "Fitted the head (%s) to %s images, with the rest of the model as it is.", name, f"{len(labels):,}"
            )
    return True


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


def ridge_classifier(features: Tensor, targets: Tensor, has_bias: bool) -> tuple[Tensor, Tensor, float]:
    """A weight, a bias and their loss. Ridge regression gives what each row would score had it been left out of the
    fit, and those scores choose the penalty and turn the outputs into logits.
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
    return weight, scale * prior - weight @ centre, loss
