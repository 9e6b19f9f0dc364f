"""Sums a run up for summary.json. Its scores are those of one model: the one that `weights=RUN` takes."""

from pathlib import Path
from typing import cast

from runner.data.source import Data, HeldOut
from runner.reporting.figures import Figures, Metric
from runner.reporting.logger import StageOutline
from runner.sparse.pruning.masks import count_masked_zeros, overall_sparsity
from runner.sparse.stages import ModelState, Stage
from runner.training.calibration import score_weights
from runner.training.components import Components
from runner.training.cost import measure_cost
from runner.training.evaluation import Scores, prefixed
from runner.training.state import Progress
from runner.training.timeline import Span
from runner.weights.read import WeightsFile, read_weights

# The columns that describe an epoch's training, and not the model that it ended with.
_OF_TRAINING = ("epoch", "step", "stage", "lr", "train_loss", "images_per_second", "image_size", "batch_size")
_SUMMED = ("train_seconds", "train_flops")


def outline(parts: Components, spans: list[Span]) -> list[StageOutline]:
    """The plan, as the loggers get it."""
    outlines = []
    for span in spans:
        stage = span.stage
        flops = parts.cost(stage.architecture, stage).train_flops * span.samples(parts.info.train_samples)
        outlines.append(StageOutline(stage.name, span.epochs, stage.steps, flops))
    return outlines


def size_of(parts: Components, stage: Stage, model: ModelState) -> Figures:
    """`flops` are those of a forward pass for one sample, at the size that it is scored at."""
    cost = measure_cost(parts.model_of(model.architecture), parts.task, parts.info, stage.resized_to)
    sparsity = overall_sparsity(count_masked_zeros(model.weights, model.masks))
    return {"params": cost.params, "flops": cost.forward_flops, "sparsity": sparsity}


def score_result(
    parts: Components, data: Data, stages: list[Stage], folder: Path, known: Scores | None
) -> tuple[Figures, dict[str, Scores]]:
    """Reads the model back as `weights=` does. Returns its figures, and its scores by split.

    `known` are those on the validation split, if training has taken them.
    """
    source = cast(WeightsFile, parts.ranks.broadcast(read_weights(folder) if parts.ranks.is_main else None))
    model = ModelState(source.tensors, masks=source.masks, architecture=source.architecture)
    stage = stages[source.stage]
    scores = {"val": known} if known else {}
    splits: list[HeldOut] = ["val", "test"] if data.info.test_samples else ["val"]
    if splits := [split for split in splits if split not in scores]:
        scores.update(zip(splits, score_weights(parts, data, stage, model, *splits), strict=True))
    figures = size_of(parts, stage, model)
    for split, each in scores.items():
        figures |= prefixed(split, each.figures)
    return figures, scores


def results(progress: Progress, spans: list[Span], headline: Metric, completed: bool) -> Figures:
    key, test_key = headline.key, f"test_{headline.name}"
    left_out = (*_OF_TRAINING, "loss_scale", f"{key}_before_change", f"{key}_after_change")
    figures: Figures = {"stages": [], test_key: None}
    for index, span in enumerate(spans):
        if not (rows := [row for row in progress.history if row["stage"] == index]):
            break
        tests = {test_key: None} | progress.tests.get(index, {})
        figures["stages"].append(
            {"name": span.stage.name, "epochs": len(rows)}
            | {name: rows[-1][name] for name in ("params", "sparsity", key)}
            | {name: sum(row[name] for row in rows) for name in _SUMMED}
            | {f"best_{key}": headline.best([row[key] for row in rows])}
            | {f"{key}_at_entry": rows[0][f"{key}_after_change"], test_key: tests[test_key]}
            | {"is_control": span.stage.is_control}
        )
        if not span.stage.is_control:
            chosen = progress.best_row or rows[-1]
            figures |= {name: value for name, value in (rows[-1] | chosen).items() if name not in left_out}
        figures["skipped_steps"] = rows[-1]["skipped_steps"]
    # Resuming on other ranks keeps a budget's epochs or its steps, and may change the other.
    steps, epochs = sum(span.stage.steps for span in spans), sum(span.epochs for span in spans)
    is_short = progress.step < steps and progress.epoch < epochs
    return figures | {
        "epochs": progress.epoch,
        "steps": progress.step,
        "train_seconds": progress.train_seconds,
        "train_flops": sum(row["train_flops"] for row in progress.history),
        "data_wait_seconds": sum(row.get("data_wait_seconds", 0) for row in progress.history),
        f"best_{headline.name}": progress.best_row.get(key, progress.best),
        "best_epoch": progress.best_row.get("epoch"),
        "before": progress.start or None,
        "stopped_early": completed and is_short,
        "val_samples": progress.val_samples,
        "sparsity_by_layer": progress.sparsity_by_layer,
    }
