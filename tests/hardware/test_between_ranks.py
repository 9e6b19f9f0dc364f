"""What ranks say to each other in a step, and when one of them fails."""

import functools
import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from runner.cli import main
from runner.errors import UserError
from runner.hardware import ranks
from runner.hardware.base import Device
from runner.hardware.launch import run_on_ranks
from runner.training.live import LiveStage
from runner.training.loop import Trainer
from tests.hardware.runs import ANY_MODEL, OWN_PROJECT, SHORT
from tests.quick_hydra import quick_hydra
from tests.support import without_pictures

FOUR_STEPS = ("batch_size=8", "epochs=1")


def run(folder, *settings):
    with without_pictures(), quick_hydra():
        code = main([*settings, *FOUR_STEPS, f"hydra.run.dir={folder}"])
    ranks._store().set(f"{folder}/{os.environ['RANK']}", "done")
    ranks._store().wait([f"{folder}/0", f"{folder}/1"])
    return code, json.loads(Path(folder, "summary.json").read_text())


def watch_steps(folder, *settings):
    """For each step: the calls that wait for the other rank, and DDP's settings."""
    step, seen = Trainer._step, []

    def watching(self, batch):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            result = step(self, batch)
        ddp, waiting = self._live.engine._parallel, [it for it in reduce.call_args_list if "async_op" not in it.kwargs]
        seen.append((len(waiting), ddp.will_sync_module_buffers(), ddp.find_unused_parameters))
        return result

    with mock.patch.object(Trainer, "_step", watching):
        run(folder, *settings)
    return seen


def on_the_last_rank_in_step_two(folder, event):
    step = LiveStage.train_step

    def stepping(self, batch, factor, number):
        if number == 2 and os.environ["RANK"] == "1":
            event()
        return step(self, batch, factor, number)

    with mock.patch.object(LiveStage, "train_step", stepping):
        try:
            return run(folder, *SHORT)
        except ZeroDivisionError:
            ranks._store().set(f"{folder}/1", "done")


def shares_of_sixteen_cores(own):
    """The rank's workers and threads, when it is started on these cores."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(ranks, "usable_cores", return_value=own),
        mock.patch("runner.hardware.base.container_cores", return_value=16),
    ):
        os.environ.pop("OMP_NUM_THREADS", None)
        before = torch.get_num_threads()
        torch.set_num_threads(len(own))
        everyone, device = ranks.Ranks.from_environment(), Device(local_world_size=2)
        everyone.connect(device)
        shares = everyone.cores, torch.get_num_threads()
        [everyone.start_any(False) for _ in range(50)]  # votes that nobody reads must not hang the close
        everyone.close(), device.close(), torch.set_num_threads(before)
    return shares


def everything(root):
    first = 8 * int(os.environ["RANK"])
    return {
        "cores": [shares_of_sixteen_cores(set(own)) for own in (range(16), range(first, first + 8))],
        "failed": on_the_last_rank_in_step_two(root / "failed", lambda: 1 / 0),
        "built in": watch_steps(root / "built_in", *SHORT),
        "own": watch_steps(root / "own", *OWN_PROJECT, *ANY_MODEL, "model=with_dropout"),
        "stopped": on_the_last_rank_in_step_two(root / "stopped", lambda: signal.raise_signal(signal.SIGTERM)),
    }


@pytest.mark.slow
def test_steps_stops_and_errors_on_two_ranks(tmp_path):
    """In one set of processes, since starting them costs more than the runs."""
    outcomes = run_on_ranks(functools.partial(everything, tmp_path), 2)
    assert outcomes["cores"] == [(8, 8), (8, 8)]
    assert outcomes["built in"] == [(0, False, False)] * 4
    assert outcomes["own"] == [(0, False, True)] * 4
    code, summary = outcomes["stopped"]
    assert (code, summary["status"], summary["steps"]) == (130, "interrupted", 3)
    code, summary = outcomes["failed"]
    assert (code, summary["error"]) == (1, "Rank 1 failed: ZeroDivisionError: division by zero")


def test_the_launcher_writes_the_summary_that_a_killed_first_rank_could_not(run_cli):
    folder = None
    for cause in ("Rank 1 ran out of memory.", "Rank 1 failed again."):
        with mock.patch("runner.modes.run_on_ranks", side_effect=UserError(cause)):
            failed = run_cli(*SHORT, "devices=2", folder=folder)
        folder = failed.folder
        assert (failed.code, failed.summary["status"], failed.summary["error"]) == (1, "failed", cause)


def test_a_failed_rank_does_not_wait_for_the_others_to_leave_a_cards_group(monkeypatch):
    destroyed = []
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "destroy_process_group", destroyed.append)
    hosts = mock.Mock()
    ranks.Ranks(_cpu_group=hosts).close(failed=True), ranks.Ranks(_cpu_group=hosts).close()
    assert destroyed == [hosts, None]
