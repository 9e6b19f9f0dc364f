"""The worker processes, apart from images."""

import multiprocessing
import os
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from runner.data.images import ArrayImages
from runner.data.rendering import Renderer, RenderPool
from runner.data.workers import in_workers
from runner.errors import UserError
from runner.utils.signals import STOP_SIGNALS


def sample(number):
    return {"tokens": torch.full((100_000,), number), "pid": os.getpid()}


def fail(error, job):
    raise error


@pytest.mark.parametrize(("jobs", "count"), [(0, 2), (1, 3), (20, 2)])
def test_results_come_in_order_and_outside_shared_memory(jobs, count):
    results = list(in_workers(sample, range(jobs), count))
    assert [int(result["tokens"][-1]) for result in results] == list(range(jobs))
    assert len({result["pid"] for result in results} - {os.getpid()}) == min(jobs, count)
    assert not any(result["tokens"].is_shared() for result in results)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [(UserError("Mend it."), UserError, r"^Mend it\.$"), (OSError("odd"), RuntimeError, "(?s)in fail.*OSError: odd")],
)
def test_a_failure_reaches_the_main_process(error, kind, message):
    with pytest.raises(kind, match=message):
        list(in_workers(partial(fail, error), range(3), 2))


def test_workers_sit_out_a_stop_signal():
    results = in_workers(sample, range(20), 1)
    pid = next(results)["pid"]
    for stop in STOP_SIGNALS:
        os.kill(pid, stop)
    assert len(list(results)) == 19


def test_closing_does_not_wait_for_a_slow_sample():
    others, start = set(multiprocessing.active_children()), time.monotonic()
    with closing(in_workers(time.sleep, [0, 600, 600], 2)) as results:
        next(results)
    assert time.monotonic() - start < 60
    assert set(multiprocessing.active_children()) <= others


def test_a_batch_stays_as_it_is_until_the_next_is_asked_for():
    numbers = np.arange(31)
    images = ArrayImages(numbers.astype(np.uint8).reshape(-1, 1, 1, 1), numbers)
    batches = np.split(numbers, range(3, 31, 3))
    pool = RenderPool([images], 2)
    rendered = pool.render(Renderer(images, np.asarray, (1, 1, 1), 0), zip(batches, batches, strict=True), 3)
    for batch, (pixels, labels) in zip(batches, rendered, strict=True):
        time.sleep(0.02)  # the workers run as far ahead as they may
        assert pixels.ravel().tolist() == labels.tolist() == batch.tolist()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs processor affinity")
def test_workers_get_back_the_cores_that_a_device_took_from_the_main_thread():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert list(in_workers(os.sched_getaffinity, [0], 1)) == [cores]
    finally:
        os.sched_setaffinity(0, cores)
