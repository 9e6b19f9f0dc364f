"""`mode=train`, fresh or resumed."""

import logging
import shlex
from contextlib import ExitStack, closing

from runner.data.catalog import stored_description
from runner.data.source import Data
from runner.errors import UserError, first_line
from runner.modes.findings import report_findings
from runner.reporting.figures import Figures
from runner.reporting.logger import RunInfo
from runner.reporting.outcome import outcome
from runner.reporting.run import RunReporter
from runner.reporting.summary import UNFINISHED, write_summary
from runner.run.assembly import build_components
from runner.run.budget import repeating_overrides, with_pace
from runner.run.build import build_logger, build_schedule
from runner.run.folder import record_config, record_going_back
from runner.run.models import starting_weights
from runner.run.presets import apply_preset, trial_parts
from runner.run.rank import Run
from runner.run.validation import needs_validation, with_validation_split
from runner.training.checkpoint import CheckpointWriter, RunIdentity, read_checkpoint
from runner.training.clock import Clock
from runner.training.evaluation import Scores
from runner.training.forecast import try_largest_stage
from runner.training.head import with_fitted_head
from runner.training.loop import Trainer
from runner.training.mistakes import persistent
from runner.training.results import outline, results, score_result
from runner.training.resume import restore_best, resume_run, settle_folder
from runner.training.start import start_run
from runner.training.state import Progress, deciding_figure
from runner.training.timeline import warn_of_waste
from runner.weights import LATEST

log = logging.getLogger(__name__)


def train(run: Run) -> None:
    request, config, summary, metrics = run.request, run.config, run.summary, run.task.metrics
    earlier, state = read_checkpoint(request.checkpoint) if request.checkpoint else (None, None)
    source = None if earlier else starting_weights(config)
    build_schedule(config)  # a wrong one is refused before any data is read
    tracker, teacher = build_logger(config), run.task.teacher_weights()
    teacher_digest = teacher.digest if teacher else None
    if earlier and earlier.teacher_digest != teacher_digest:
        raise UserError(
            f"{config.task.teacher} no longer holds the weights that have taught this run. Point task.teacher at "
            "those, or start a new run from this one with weights=FOLDER."
        )
    with ExitStack() as stack:
        data = stack.enter_context(closing(run.open_data("resume" if earlier else "train", earlier or source, teacher)))
        if data.info.val_is_test and needs_validation(request, earlier):
            data.close()
            run, data = with_validation_split(run, source, teacher)
            stack.callback(data.close)
        head_error = 0.0
        if source and config.preset in ("finetune", "recovery"):
            source, head_error = with_fitted_head(trial_parts(run, data, source), data, source)
        run, pace = (run, None) if config.time is None else with_pace(run, data, source, earlier)
        run = run if earlier else apply_preset(run, data.info, data, source, head_error)
        request, config, info, schedule = run.request, run.config, data.info, build_schedule(run.config)
        parts = build_components(run, info, data, source, earlier.base_architecture if earlier else None)
        if earlier is None or state is None:
            stages, state = start_run(parts, data, source)
            del source  # or it would stay in memory for the whole run
        else:
            stages = resume_run(parts, data, earlier, state)
            log.info(
                "Resuming at step %d, in epoch %d, from %s",
                *(state.progress.step, state.progress.epoch + 1, request.checkpoint),
            )
        progress = state.progress
        clock = Clock(parts, stages, progress, pace, request.began) if pace else None
        spans = clock.spans if clock else parts.spans(stages)
        if earlier is None or earlier.config["objective"] != config.objective:
            progress.best_by = deciding_figure(config.objective, metrics, config.ema.decay is not None)
            progress.stale_epochs = 0
        warn_of_waste(schedule, spans)
        try_largest_stage(parts, stages[progress.stage :], data)
        if clock and (earlier is None or earlier.config["time"] != config.time):
            clock.start()

        writer = reporter = None
        if run.ranks.is_main:
            identity = RunIdentity(
                arch=summary["hparams"]["model"],
                config=request.values,
                overrides=request.overrides,
                classes=info.classes,
                data=stored_description(info, config.dataset),
                train_samples=info.train_samples,
                stages=stages,
                planned_budget=earlier.planned_budget if earlier else {"epochs": config.epochs, "steps": config.steps},
                base_architecture=parts.base_architecture,
                teacher_digest=teacher_digest,
            )
            writer = CheckpointWriter(request.folder, identity)
            if request.checkpoint:  # only now, so that a resume that is refused changes nothing
                settle_folder(parts, writer, request.checkpoint, state)
                _record_resume(run)
            reporter = RunReporter(tracker, parts.strategy.pictures(), draws=request.draws_pictures)
            stack.callback(reporter.close)
            so_far = list(progress.history), progress.step, progress.train_seconds
            plan = outline(parts, spans)
            reporter.start(RunInfo(request.folder, request.values, summary["hparams"], metrics, plan, *so_far))
        if request.checkpoint:
            restore_best(run.ranks, request.folder, request.checkpoint, progress)
        figures: Figures = {}
        scores: dict[str, Scores] = {}
        try:
            trainer = Trainer(parts, data, spans, schedule, state, writer, reporter, clock)
            if trainer.run():
                figures, scores = score_result(parts, data, stages, request.folder, trainer.result_scores)
            summary["status"] = "completed" if scores else "interrupted"
        except KeyboardInterrupt:
            summary["status"] = "interrupted"
        except Exception as error:
            summary["error"] = first_line(error)  # for the loggers, which finish before the job's own record
            raise
        finally:
            summary.update(results(progress, spans, metrics[0], bool(scores)) | figures)
            summary["repeat"] = repeating_overrides(config, spans) if clock and scores else None
            summary["peak_memory_bytes"] = run.device.peak_memory()
            if reporter:
                _report_end(run, reporter, data, scores, progress)


def _record_resume(run: Run) -> None:
    request, folder = run.request, run.request.folder
    write_summary(folder, run.summary | {"status": UNFINISHED})
    record_config(folder, request.values, request.overrides, keeps_first=True)
    if request.checkpoint and request.checkpoint.resolve() != (folder / LATEST).resolve():
        record_going_back(folder, request.checkpoint)


def _report_end(run: Run, reporter: RunReporter, data: Data, scores: dict[str, Scores], progress: Progress) -> None:
    reporter.console.show_stages(run.summary)
    if run.summary["stopped_early"]:
        log.info("Stopped early, since %s had stopped improving.", progress.best_by or "the score")
    if run.summary["repeat"]:
        log.info("To repeat this run by steps, add: %s", shlex.join(run.summary["repeat"]))
    if scores:
        log.info("%s", outcome(run.summary, run.task.metrics[0], data.info.noun))
        for path in report_findings(run.request, data, scores, persistent(progress.mistakes, progress.epoch)):
            reporter.log_picture(path)
    reporter.finish(run.summary)
