"""`mode=train`, fresh or resumed."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.record import record_config, record_going_back
from runner.data.catalog import stored_description
from runner.data.source import Data
from runner.errors import UserError, first_line
from runner.reporting.classes import report_classes
from runner.reporting.figures import Figures
from runner.reporting.logger import RunInfo
from runner.reporting.run import RunReporter
from runner.reporting.summary import UNFINISHED, write_summary
from runner.run.build import Experiment
from runner.run.request import Request
from runner.sparse.stages import ModelState, RunFacts, Stage, enter_stage
from runner.tasks.teacher import digest_of
from runner.training.best import deciding_figure, is_at_best
from runner.training.calibration import rehearse
from runner.training.checkpoint import CheckpointWriter, RunIdentity, read_checkpoint
from runner.training.checkpoint_names import LATEST
from runner.training.components import Components
from runner.training.forecast import try_largest_stage
from runner.training.freezing import refuse_frozen_growth, refuse_frozen_head
from runner.training.loop import Trainer
from runner.training.origin import score_origin
from runner.training.rebudget import stages_for_budget, stages_for_ranks
from runner.training.results import outline, results
from runner.training.state import EpochTally, Progress, RunState
from runner.training.superseded import settle_folder
from runner.training.takeover import skip_epochs, take_over
from runner.utils.typed import checked
from runner.weights.fit import load_weights
from runner.weights.head import with_head_for
from runner.weights.read import WeightsFile

log = logging.getLogger(__name__)


def train(experiment: Experiment, request: Request) -> None:
    config, folder, summary = request.config, request.folder, experiment.summary
    earlier, state = read_checkpoint(request.checkpoint) if request.checkpoint else (None, None)
    schedule, metrics, patience = experiment.schedule(), experiment.task.metrics, config.early_stopping.patience
    tracker = experiment.tracker()
    with ExitStack() as stack:
        classes, teachers = earlier.classes if earlier else None, [experiment.teacher] if experiment.teacher else []
        teacher_digest = digest_of(teachers[0]) if teachers else None
        if earlier and earlier.teacher_digest != teacher_digest:
            raise UserError(
                f"{config.task.teacher} no longer holds the weights that have taught this run. Point task.teacher at "
                "those, or start a new run from this one with weights=FOLDER."
            )
        data = stack.enter_context(closing(experiment.open_data(classes, model=earlier, teachers=teachers)))
        info, bench = data.info, experiment.workbench(data.info, data, earlier)
        facts = bench.facts(config.epochs, config.steps)
        if earlier is None or state is None:
            stages, state = _begin(bench, facts, data, experiment.starting_weights)
            del experiment.starting_weights  # or it would stay in memory for the whole run
        else:
            stages = _carry_on(bench, facts, data, earlier, state, request)
        spans, costs = bench.spans(stages, facts), [bench.cost(stage.architecture, stage) for stage in stages]
        schedule.warn_of_waste(spans)
        progress, writer, reporter = state.progress, None, None
        if earlier is None or earlier.config.get("objective") != config.objective:
            progress.best_by = deciding_figure(config.objective, metrics, config.ema.decay is not None)
            progress.stale_epochs = 0
        if not (ends_stage := progress.has_ended(stages[progress.stage], patience)):
            progress.tests.pop(progress.stage, None)  # that was the score of an end that is one no longer
        try_largest_stage(bench, stages[progress.stage :], data)
        if experiment.ranks.is_main:
            identity = RunIdentity(
                arch=summary["hparams"]["model"],
                config=request.values,
                overrides=request.overrides,
                classes=info.classes,
                data=stored_description(info, config.dataset),
                train_samples=info.train_samples,
                stages=stages,
                planned_budget=earlier.planned_budget if earlier else {"epochs": config.epochs, "steps": config.steps},
                base_architecture=bench.base_architecture,
                teacher_digest=teacher_digest,
            )
            writer = CheckpointWriter(folder, identity)
            if request.checkpoint:  # only now, so that a resume that is refused changes nothing
                is_target = bench.strategy.is_target(progress.stage, progress.stage_step)
                is_best = is_target and is_at_best(progress, metrics[0])
                settle_folder(writer, request.checkpoint, state, is_best=is_best, ends_stage=ends_stage)
                write_summary(folder, summary | {"status": UNFINISHED})
                record_config(folder, request.values, request.overrides, resumed=True)
                if request.checkpoint.resolve() != (folder / LATEST).resolve():
                    record_going_back(folder, request.checkpoint)
            reporter = RunReporter(tracker, bench.strategy.pictures(), draws=request.draws_pictures)
            stack.callback(reporter.close)
            plan = outline(spans, costs, info.train_samples)
            so_far = list(progress.history), progress.step, progress.train_seconds
            reporter.start(RunInfo(folder, request.values, summary["hparams"], metrics, plan, *so_far))
        try:
            completed = Trainer(bench, data, spans, schedule, state, writer, reporter).run()
            summary["status"] = "completed" if completed else "interrupted"
        except KeyboardInterrupt:
            summary["status"] = "interrupted"
        except Exception as error:
            summary["error"] = first_line(error)  # for the loggers, which finish before the job's own record
            raise
        finally:
            summary.update(results(progress, spans, metrics[0], summary["status"] == "completed"))
            summary["peak_memory_bytes"] = bench.device.peak_memory()
            if reporter:
                _finish(reporter, folder, info.classes, progress, summary)


def _finish(
    reporter: RunReporter, folder: Path, classes: tuple[str, ...], progress: Progress, summary: Figures
) -> None:
    confusion = progress.confusion if classes and summary["status"] != "failed" else None
    if confusion is not None:
        reporter.confusion = classes, confusion.numpy()
    reporter.finish(summary)
    if summary["stopped_early"]:
        log.info("Stopped early, since %s had stopped improving.", progress.best_by or "the score")
    if confusion is not None:
        averages = summary["val_balanced_acc1"], summary["val_f1"]
        log.info("The last model has a balanced top-1 of %.2f%% and a macro F1 of %.2f%%.", *averages)
        report_classes(folder, classes, confusion.numpy())
    if (key := progress.best_by) and (value := progress.best_row.get(key)) not in (None, summary.get(key)):
        log.info("weights= takes this folder's best model, of epoch %d: %s %.4g.", summary["best_epoch"], key, value)


def _plan(bench: Components, facts: RunFacts, data: Data) -> list[Stage]:
    return bench.plan(replace(facts, rehearse=partial(rehearse, bench, data)))


def _begin(bench: Components, facts: RunFacts, data: Data, source: WeightsFile | None) -> tuple[list[Stage], RunState]:
    config, stages = bench.config, _plan(bench, facts, data)
    start = _starting_weights(bench, source)
    refuse_frozen_growth(bench, stages, start.weights if config.origin else None)
    changes_shape = start.architecture or (config.origin and stages[0].is_sketch)
    figures = score_origin(bench, data, stages[0], start) if changes_shape else {}
    began = time.perf_counter()
    state = RunState(enter_stage(bench.strategy, stages, 0, start))
    state.progress.tally = EpochTally(figures=figures, seconds=time.perf_counter() - began if changes_shape else 0.0)
    if config.start_epoch:
        skip_epochs(state, config.start_epoch, stages, facts)
        is_plain_sgd = config.optimizer.kind.endswith("sgd") and config.sparse.kind == "none"
        if source and is_plain_sgd and "optimizer" not in config.user_classes:
            take_over(state, source, bench.build_model(blank=True))
    return stages, state


def _carry_on(
    bench: Components, facts: RunFacts, data: Data, earlier: RunIdentity, state: RunState, request: Request
) -> list[Stage]:
    """The stored stages, fitted to the present budget."""
    info, progress = bench.info, state.progress

    def facts_at(budget: dict[str, Any], ranks: int | None = None) -> RunFacts:
        epochs, steps = (checked(int | None, budget[key], key) for key in ("epochs", "steps"))
        return bench.facts(epochs, steps, ranks)

    if info.train_samples != earlier.train_samples:
        raise UserError(
            f"This run trained on {earlier.train_samples:,} {info.noun}s, but the dataset now has "
            f"{info.train_samples:,}. Point dataset.root at the same data, or start a new run from its weights with "
            "weights=FOLDER."
        )

    def shapes(stages: list[Stage]) -> list[Any]:
        return [stage.is_sketch or stage.architecture for stage in stages]

    if shapes(_plan(bench, facts_at(earlier.planned_budget), data)) != shapes(earlier.stages):
        raise UserError(
            "The model's code has changed since this run began, and its stages no longer match. Restore it."
        )
    before = facts_at(earlier.config, ranks=len(state.rng))
    stages = stages_for_ranks(earlier.stages, before, facts, progress)
    stages = stages_for_budget(bench.strategy, stages, before, facts, progress)
    refuse_frozen_growth(bench, stages[progress.stage :])
    log.info("Resuming at step %d, in epoch %d, from %s", progress.step, progress.epoch + 1, request.checkpoint)
    return stages


def _starting_weights(bench: Components, source: WeightsFile | None) -> ModelState:
    model, path = bench.build_model(), bench.config.origin
    if source is None:
        return ModelState(model.state_dict())
    source, untrained = with_head_for(bench.info.classes, model, source)
    refuse_frozen_head(untrained, bench.config.frozen)
    if smaller := bench.strategy.adopt(model, source.tensors):
        log.info("Growing from the weights in %s", path)
        return replace(smaller, masks=source.masks)
    if source.architecture and not bench.base_architecture:
        raise UserError(
            f"{path} is from a stage before the model reached its full size. Go on with resume=, grow it with "
            "sparse=compound, or start from a checkpoint of the last stage."
        )
    replaced = load_weights(model, source.tensors, replace_head=True)
    refuse_frozen_head(replaced, bench.config.frozen)
    log.info("Starting from the weights in %s", path)
    masks = {name: mask for name, mask in source.masks.items() if name not in replaced}
    return ModelState(model.state_dict(), masks=masks)
