"""`mode=train`, fresh or resumed."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from runner.data.source import DataInfo
from runner.errors import UserError
from runner.experiment import Experiment
from runner.modes.preparation import prepare_workbench, stage_costs
from runner.modes.request import Request
from runner.reporting.records import Summary
from runner.reporting.run import RunReporter
from runner.sparse.stages import ModelState, Stage
from runner.training.checkpoint import CheckpointWriter, RunIdentity, read_checkpoint, set_later_files_aside
from runner.training.checkpoint_names import LATEST
from runner.training.live import Workbench
from runner.training.loop import Trainer
from runner.training.rebudget import stages_for_budget
from runner.training.results import add_results, outline
from runner.training.state import Progress, RunState
from runner.training.takeover import skip_epochs, take_over
from runner.training.timeline import Span, lay_out
from runner.weights.fit import load_weights
from runner.weights.read import read_weights

log = logging.getLogger(__name__)


def train(experiment: Experiment, request: Request, summary: Summary) -> None:
    config, folder, is_main = request.config, request.folder, experiment.ranks.is_main
    earlier, state = read_checkpoint(request.checkpoint) if request.checkpoint else (None, None)
    schedule = experiment.schedule()
    with ExitStack() as stack:
        data = stack.enter_context(closing(experiment.open_data(earlier.classes if earlier else None)))
        info = data.info
        bench = prepare_workbench(experiment, info, summary)
        setting = experiment.setting(info, epochs=config.epochs, steps=config.steps)
        if earlier is None or state is None:
            budget = {"epochs": config.epochs, "steps": config.steps}
            stages = bench.strategy.plan(setting)
            state = RunState(bench.strategy.begin(_starting_weights(bench, config.weights)))
            if config.start_epoch:
                skip_epochs(state, config.start_epoch, stages, setting)
                is_plain_sgd = config.optimizer.kind.endswith("sgd") and config.sparse.kind == "none"
                if config.weights and is_plain_sgd and "optimizer" not in config.user_classes:
                    take_over(state, read_weights(Path(config.weights)), bench.build_blank_model())
        else:
            budget = earlier.planned_budget
            first = experiment.setting(info, epochs=budget["epochs"] or 0, steps=budget["steps"])
            _check_same_course(earlier, info, bench.strategy.plan(first))
            before = experiment.setting(info, epochs=earlier.config["epochs"], steps=earlier.config["steps"])
            stages = stages_for_budget(bench.strategy, earlier.stages, before, setting, state.progress)
            _announce_resume(request, state.progress, is_main)
        spans, costs, progress = lay_out(stages, setting.steps_per_epoch), stage_costs(bench, stages), state.progress
        _check_warmup(config.scheduler.warmup_epochs, spans)

        writer = reporter = None
        if is_main:
            arch = summary.hparams["model"]
            identity = RunIdentity(
                arch, request.values, request.overrides, info.classes, info.train_samples, stages, budget
            )
            writer = CheckpointWriter(folder, identity)
            plan = outline(spans, costs, info.train_samples)
            reporter = RunReporter(
                folder, plan, list(progress.history), progress.step, summary.hparams, progress.train_seconds
            )
            stack.callback(reporter.close)
        trainer = Trainer(
            bench=bench,
            data=data,
            spans=spans,
            costs=costs,
            schedule=schedule,
            state=state,
            seed=config.seed,
            log_every=config.log_every,
            checkpoint_minutes=config.checkpoint_every,
            limit_val_batches=config.limit_val_batches,
            writer=writer,
            reporter=reporter,
        )
        try:
            summary.status = "completed" if trainer.run() else "interrupted"
        except KeyboardInterrupt:
            summary.status = "interrupted"
        finally:
            add_results(summary, progress, spans)
            summary.peak_memory_bytes = bench.device.peak_memory()
            if reporter:
                reporter.finish(summary)


def _starting_weights(bench: Workbench, path: str | None) -> ModelState:
    model = bench.build_model()
    if path is None:
        return ModelState(model.state_dict())
    source = read_weights(Path(path))
    if source.architecture:
        raise UserError(
            f"{path} is from a stage before the model reached its full size. Go on with resume=, or start from a "
            "checkpoint of the last stage."
        )
    replaced = load_weights(model, source.tensors, replace_head=True)
    log.info("Starting from the weights in %s", path)
    masks = {name: mask for name, mask in source.masks.items() if name not in replaced}
    return ModelState(model.state_dict(), masks=masks)


def _check_same_course(earlier: RunIdentity, info: DataInfo, stages: list[Stage]) -> None:
    if info.train_samples != earlier.train_samples:
        raise UserError(
            f"This run trained on {earlier.train_samples:,} images, but the dataset now has {info.train_samples:,}. "
            "Point dataset.root at the same data, or start a new run from its weights with weights=FOLDER."
        )
    if [stage.architecture for stage in stages] != [stage.architecture for stage in earlier.stages]:
        raise UserError(
            "The model's code has changed since this run began, and its stages no longer match. Restore it."
        )


def _announce_resume(request: Request, progress: Progress, is_main: bool) -> None:
    assert request.checkpoint is not None
    log.info("Resuming at step %d, in epoch %d, from %s", progress.step, progress.epoch + 1, request.checkpoint)
    if is_main and request.checkpoint != request.folder / LATEST:
        set_later_files_aside(request.folder, progress)


def _check_warmup(warmup_epochs: float, spans: list[Span]) -> None:
    if warmup_epochs > spans[0].schedule_epochs:
        log.warning(
            "scheduler.warmup_epochs=%g is longer than the run (%.3g epochs), so the rate never reaches optimizer.lr",
            *(warmup_epochs, spans[0].schedule_epochs),
        )
