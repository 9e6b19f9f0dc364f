"""Sums a run's history up for summary.json."""

from runner.reporting.records import StageOutline, StageSummary, Summary
from runner.training.cost import Cost
from runner.training.state import Progress
from runner.training.timeline import Span


def stage_samples(span: Span, train_samples: int) -> int:
    whole_epochs, extra_steps = divmod(span.stage.steps, span.steps_per_epoch)
    batch_size = span.stage.batch_size
    return whole_epochs * min(train_samples, span.steps_per_epoch * batch_size) + extra_steps * batch_size


def outline(spans: list[Span], costs: list[Cost], train_samples: int) -> list[StageOutline]:
    return [
        StageOutline(
            span.stage.name, span.epochs, span.stage.steps, cost.train_flops * stage_samples(span, train_samples)
        )
        for span, cost in zip(spans, costs, strict=True)
    ]


def add_results(summary: Summary, progress: Progress, spans: list[Span]) -> None:
    history = progress.history
    summary.epochs, summary.steps = progress.epoch, progress.step
    summary.train_seconds = progress.train_seconds
    summary.train_flops = sum(record.train_flops for record in history)
    summary.best_acc1, summary.val_samples = progress.best_acc1, progress.val_samples
    summary.sparsity_by_layer = progress.sparsity_by_layer
    summary.stages = []
    for index, span in enumerate(spans):
        if not (records := [record for record in history if record.stage == index]):
            break
        last = records[-1]
        summary.stages.append(
            StageSummary(
                name=span.stage.name,
                epochs=len(records),
                params=last.params,
                sparsity=last.sparsity,
                val_acc1=last.val_acc1,
                train_seconds=sum(record.train_seconds for record in records),
                train_flops=sum(record.train_flops for record in records),
                best_val_acc1=max(record.val_acc1 for record in records),
                val_acc1_at_entry=records[0].val_acc1_after_change,
                test_acc1=progress.test_acc1.get(index),
                is_control=span.stage.is_control,
            )
        )
        summary.skipped_steps = last.skipped_steps
        if not span.stage.is_control:
            summary.val_acc1, summary.val_acc5, summary.val_loss = last.val_acc1, last.val_acc5, last.val_loss
            summary.ema_val_acc1, summary.test_acc1 = last.ema_val_acc1, progress.test_acc1.get(index)
            summary.params, summary.sparsity = last.params, last.sparsity
