"""Decoding speed against ImageFolder, and start time and workers' memory at ImageNet's number of files (Linux)."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.image_trees import linked_tree, write_photos
from runner.data import resizing
from runner.data.catalog import open_data
from runner.data.options import AugmentOptions, DatasetOptions
from runner.data.source import Batch, Feed

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH = 64


def decoding(scratch: Path, photos: int, rounds: int, clock: Callable[[], float]) -> None:
    """All read every file in every round, in this process on one thread, and deliver normalised float32 batches."""
    root = scratch / "photos"
    write_photos(root, photos)
    augment = AugmentOptions(crop="resized", flip=True)
    options = DatasetOptions("folder", str(root), hold_mb=0, mean=_MEAN, std=_STD, augment=augment)
    data = open_data(options, seed=0, workers=0)
    feed = Feed(_BATCH, torch.device("cpu"), channels_last=True)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    folder = datasets.ImageFolder(root / "train", transforms.Compose([*steps, transforms.Normalize(_MEAN, _STD)]))

    def whole_jpegs(epoch: int) -> Iterator[Batch]:
        with mock.patch.object(resizing, "top_rows", lambda image, rows: image):
            yield from data.train_batches(feed, epoch, 0, photos)

    contenders = {
        "ImageFolder with PIL": lambda epoch: DataLoader(folder, _BATCH, shuffle=True),
        "runner, decoding below the crop too": whole_jpegs,
        "runner": lambda epoch: data.train_batches(feed, epoch, 0, photos),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for epoch in range(rounds + 1):  # the first round warms up
        for name, batches in contenders.items():
            start = clock()
            images = sum(len(batch[0]) for batch in batches(epoch))
            if epoch:
                rates[name].append(images / (clock() - start))
    kilobytes = statistics.mean(Path(path).stat().st_size for path, _ in folder.samples) / 1000
    print(f"\nRandom resized crop to 224, flip, normalise: {photos} JPEGs of {kilobytes:.0f} kB, {rounds} rounds\n")
    print("| Pipeline | Images/s on one core, median | Range | Ratio |\n|---|---|---|---|")
    baseline = statistics.median(rates["ImageFolder with PIL"])
    for name, values in rates.items():
        median = statistics.median(values)
        print(
            f"| {name} | {median:.0f} | {min(values):.0f} to {max(values):.0f} | {median / baseline:.2f} |", flush=True
        )


def _start(tree: Path, scratch: Path, *overrides: str) -> subprocess.Popen[str]:
    # hold_mb=0, since the tree's small images would otherwise be decoded once, which ImageNet's cannot be.
    data = ["dataset=imagenet", f"dataset.root={tree}", "dataset.hold_mb=0"]
    run = ["epochs=1", "limit_val_batches=1", f"hydra.run.dir={tempfile.mkdtemp(dir=scratch)}"]
    command = [sys.executable, "-m", "runner", *data, *run, *overrides]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _finish(process: subprocess.Popen[str], seen: str = "") -> None:
    output = seen + process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"The run failed:\n{output}")


def seconds_to_first_step(tree: Path, scratch: Path, model: str) -> float:
    """From launching the command until its data workers exist, which is when step 1 asks for its batch."""
    start = time.perf_counter()
    process = _start(tree, scratch, f"model={model}", "batch_size=8", "limit_train_batches=1", "workers=1")
    while process.poll() is None and not _workers(process.pid):
        time.sleep(0.02)
    seconds = time.perf_counter() - start
    _finish(process)
    return seconds


def worker_megabytes(tree: Path, scratch: Path, steps: int | None) -> list[float]:
    """The private memory of the largest worker, sampled through an epoch of a very small model."""
    small = ("model=toy", "dataset.image_size=4", "batch_size=1024", "amp=O0", "device=cpu", "device.threads=1")
    process = _start(tree, scratch, *small, "workers=2", f"limit_train_batches={steps or 'null'}")
    first, samples = None, []
    while process.poll() is None:
        pids = _workers(process.pid)
        first = first or next(iter(pids), None)
        if first in pids and (size := max(map(_private_megabytes, pids))):
            samples.append(size)
        time.sleep(0.5)
    _finish(process)
    return samples


def _workers(parent: int) -> list[int]:
    """Its forked children, which share its command line."""
    try:
        command = Path(f"/proc/{parent}/cmdline").read_bytes()
        children = [Path("/proc", pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()]
        # A worker has a second thread, unlike a child caught between fork and exec.
        return [
            int(child.name)
            for child in children
            if (child / "cmdline").read_bytes() == command and len(list((child / "task").iterdir())) > 1
        ]
    except OSError:
        return []


def _private_megabytes(pid: int) -> float:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024


def scale(scratch: Path, trees: Path, sizes: list[int], model: str, starts: int, steps: int | None) -> None:
    span = f"the first {steps} batches of 1,024" if steps else "an epoch"
    print(f"\nStart of `model={model} dataset=imagenet`, and a worker's private memory through {span}\n")
    print("| Training files | First start, s | Later starts, s: median (range) | Worker's MiB at 10%, 50%, 100% |")
    print("|---|---|---|---|")
    for entries in sizes:
        tree = linked_tree(trees, entries)
        time.sleep(2)  # the index does not trust a folder that changed a moment ago
        first, *later = (seconds_to_first_step(tree, scratch, model) for _ in range(1 + starts))
        samples = worker_megabytes(tree, scratch, steps)
        memory = ", ".join(f"{samples[int(part * (len(samples) - 1))]:.1f}" for part in (0.1, 0.5, 1) if samples)
        spread = f"{statistics.median(later):.1f} ({min(later):.1f} to {max(later):.1f})"
        print(f"| {entries:,} | {first:.1f} | {spread} | {memory or 'epoch too short'} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data_pipeline", description=__doc__)
    parser.add_argument("--only", choices=["decoding", "scale"])
    parser.add_argument("--photos", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="time decoding by process CPU time, on a busy machine")
    parser.add_argument("--entries", type=int, nargs="+", default=[128_116, 1_281_167])
    parser.add_argument("--trees", type=Path, help="where to generate and keep the trees (default: a temporary folder)")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--starts", type=int, default=5, help="starts with the index cached")
    parser.add_argument("--memory-steps", type=int, help="cut the epoch short after so many batches of 1,024")
    arguments = parser.parse_args(argv)
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RUNNER_CACHE_DIR=f"{folder}/cache"):
        scratch = Path(folder)
        if arguments.only != "scale":
            torch.set_num_threads(1)
            clock = time.process_time if arguments.cpu_time else time.perf_counter
            decoding(scratch, arguments.photos, arguments.rounds, clock)
            torch.set_num_threads(threads)
        if arguments.only != "decoding":
            trees = arguments.trees or scratch
            scale(scratch, trees, arguments.entries, arguments.model, arguments.starts, arguments.memory_steps)


if __name__ == "__main__":
    main()
