"""Under Slurm: a requeued job finds its folder again, and the tasks of `srun` become the ranks."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.errors import UserError
from runner.hardware.startup import under_torchrun


def folder_suffix(arguments: list[str]) -> str:
    """For a folder that the command does not name. One job may run several commands, so it tells them apart."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return f"_job{job}-{hashlib.sha256(ascii(arguments).encode()).hexdigest()[:6]}" if job.isdecimal() else ""


def folder_before_requeue(arguments: list[str]) -> Path | None:
    suffix = folder_suffix(arguments)
    if not suffix or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    return max(Path("outputs").absolute().glob(f"*{suffix}"), default=None)


@contextmanager
def tasks_as_ranks() -> Iterator[None]:
    """Sets torchrun's variables from Slurm's."""
    added = {name: value for name, value in _rank_variables().items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _rank_variables() -> dict[str, str]:
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    # A batch script sees the job's task count and a rank of 0 too, but only srun starts a step.
    is_task = "STEP_NUM_TASKS" in slurm or slurm.get("PROCID", "0") != "0"
    tasks = slurm.get("STEP_NUM_TASKS", slurm.get("NTASKS", "1"))
    if under_torchrun() or not is_task or tasks == "1":
        return {}
    try:
        # Such as 4(x2),3: four tasks on each of two nodes, then three on one.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm["STEP_TASKS_PER_NODE"])
        on_node = [count for count, nodes in runs for _ in range(int(nodes or 1))][int(slurm["NODEID"])]
        # The first of a list such as gpu[03-05,09],cpu1.
        host = re.sub(r"\[(\d+)[^]]*]", r"\1", slurm["STEP_NODELIST"]).partition(",")[0]
        port = 15_000 + (31 * int(slurm["JOB_ID"]) + int(slurm["STEP_ID"])) % 15_000
        has_own_card = "GPUS_PER_TASK" in slurm  # it then sees that one alone
        return {
            "RANK": slurm["PROCID"],
            "WORLD_SIZE": tasks,
            "LOCAL_RANK": "0" if has_own_card else slurm["LOCALID"],
            "LOCAL_WORLD_SIZE": "1" if has_own_card else on_node,
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
        }
    except (LookupError, ValueError) as error:
        raise UserError(
            f"This is one of {tasks} Slurm tasks, but Slurm's variables do not say where the others are ({error!r}). "
            "Start the ranks with torchrun, or ask for one task and set devices=N."
        ) from None
