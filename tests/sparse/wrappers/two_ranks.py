"""Trains wrapped models under DistributedDataParallel on two gloo ranks, and saves what each ends with."""

import contextlib
import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from runner.sparse import sparse_model_depth, sparse_model_width

WRAPPERS = {"width": sparse_model_width, "depth": sparse_model_depth}
# Each has two passes a step and three a stage, so that one growth falls within a step and one between two.
CASES = {
    "growth first": {},
    "DDP first": {"ddp_first": True},
    "no_sync": {"ddp_first": True, "no_sync": True},
    "bucket views": {"no_sync": True, "gradient_as_bucket_view": True, "find_unused_parameters": True},
    "static graph": {"static_graph": True},
    "resumed": {"ddp_first": True, "resume_at": 2},
    "one backward": {"one_backward": True, "gradient_as_bucket_view": True},
}
STEPS = 5


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


def build(seed):
    torch.manual_seed(seed)
    blocks = (Residual(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(4))
    model = nn.Sequential(nn.Linear(6, 8), *blocks, nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_of(model, step, part, rows=slice(None)):
    batch = torch.randn(8, 9, generator=torch.Generator().manual_seed(2 * step + part))[rows]
    return (model(batch[:, :6]) - batch[:, 6:]).square().mean()


def train(kind, rank, ddp_first=False, no_sync=False, resume_at=None, one_backward=False, **options):
    """The weights after each step, and the steps in which the communication hook ran."""
    history, hooked = [], set()

    def hook(group, bucket):
        hooked.add(len(history))
        return allreduce_hook(group, bucket)

    def start():
        model, optimizer = build(seed=rank)  # DDP makes them equal, but growth draws from each rank's own
        if ddp_first:
            ddp = WRAPPERS[kind](DistributedDataParallel(model, **options), optimizer, 3, [1, 1, -1])
        else:
            ddp = DistributedDataParallel(WRAPPERS[kind](model, optimizer, 3, [1, 1, -1]), **options)
        ddp.register_comm_hook(None, hook)
        return ddp, optimizer

    (ddp, optimizer), rows = start(), slice(rank, None, 2)
    for step in range(STEPS):
        if step == resume_at:
            saved = ddp.state_dict(), optimizer.state_dict()
            ddp, optimizer = start()
            ddp.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        if one_backward:
            (loss_of(ddp, step, 0, rows) + loss_of(ddp, step, 1, rows)).backward()
        for part in () if one_backward else (0, 1):
            with ddp.no_sync() if no_sync and not part else contextlib.nullcontext():
                loss_of(ddp, step, part, rows).backward()
        optimizer.step()
        history.append(copy.deepcopy(dict(ddp.module.state_dict())))
    return history, hooked


def refusal_of_fsdp():
    model, _ = build(0)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    try:
        sparse_model_width(model, torch.optim.SGD(model.parameters()), 1, [1, -1])
    except ValueError as error:
        return str(error)


def run_rank(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    results = {(kind, case): train(kind, rank, **options) for kind in WRAPPERS for case, options in CASES.items()}
    torch.save(results | {"fsdp": refusal_of_fsdp()}, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    method = "fork" if sys.platform == "linux" else "spawn"  # importing torch is most of the time
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), nprocs=2, start_method=method)
