"""Runs contenders in turn, each in a process of its own, and tabulates what they report."""

import csv
import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runner.utils.files import write_atomically

Result = dict[str, Any]
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Bench:
    device: str
    repeats: int
    slow_repeats: int
    out: Path
    mnist: Path | None
    cifar10: Path | None
    photos: Path | None
    imagenette: Path | None
    reuse: bool = False
    timm: Path | None = None  # the folder of its train.py

    def runner(self, *overrides: str, seed: int, keep: Path | None = None, of: Sequence[str] = ()) -> Result:
        """A real `python -m runner`: its summary, with metrics.csv's rows as `epochs`. Its folder goes to `keep`.

        `of` is the command that made its `weights=`, where the path alone would not tell `--reuse` two runs apart.
        """
        return self._recorded([*overrides, f"seed={seed}", *of], partial(self._runner, overrides, seed, keep))

    def script(self, module: str, *arguments: str, seed: int) -> Result:
        """A baseline, which prints the same figures as its last line."""
        return self._recorded([module, *arguments, f"--seed={seed}"], partial(self._script, module, arguments, seed))

    def _recorded(self, command: list[str], measure: Callable[[], Result]) -> Result:
        path = self.out / "runs" / f"{hashlib.sha256(repr([self.device, command]).encode()).hexdigest()[:16]}.json"
        if not (self.reuse and path.exists()):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, json.dumps(measure() | {"command": command}))
        return json.loads(path.read_text())

    def _runner(self, overrides: Sequence[str], seed: int, keep: Path | None) -> Result:
        with TemporaryDirectory() as folder:
            settings = (f"device={self.device}", f"seed={seed}", f"hydra.run.dir={folder}/run")
            _, wall = _run([sys.executable, "-m", "runner", *overrides, *settings])
            summary = json.loads(Path(folder, "run", "summary.json").read_text())
            metrics = Path(folder, "run", "metrics.csv")
            rows = list(csv.DictReader(metrics.read_text().splitlines())) if metrics.exists() else []
            if keep:
                shutil.copytree(metrics.parent, keep, dirs_exist_ok=True)
        epochs = [{key: float(value) for key, value in row.items() if value} for row in rows]
        return summary | {"epochs": epochs, "wall_seconds": wall}

    def _script(self, module: str, arguments: Sequence[str], seed: int) -> Result:
        settings = (f"--device={self.device}", f"--seed={seed}")
        output, wall = _run([sys.executable, "-m", f"benchmarks.{module}", *arguments, *settings])
        return json.loads(output.splitlines()[-1]) | {"wall_seconds": wall}

    def show(self, module: str, *arguments: str) -> None:
        """A benchmark that prints its own table."""
        print(output_of(module, *arguments), flush=True)

    def alternate(
        self, name: str, contenders: dict[str, Callable[..., Result]], slow: Sequence[str] = ()
    ) -> dict[str, list[Result]]:
        """Each contender once a round, with the round as its seed. The results so far are kept in `out`."""
        results: dict[str, list[Result]] = {label: [] for label in contenders}
        for seed in range(self.repeats):
            for label, contender in contenders.items():
                if label in slow and seed >= self.slow_repeats:
                    continue
                results[label].append(contender(seed=seed))
                print(f"{name}: {label}, round {seed + 1}: {results[label][-1]['wall_seconds']:.0f} s", file=sys.stderr)
                (self.out / f"{name}.json").write_text(json.dumps(results))
        return results


def spread(values: Iterable[float], digits: int = 1) -> str:
    """The median, then the range."""
    ordered = sorted(values)
    middle = f"{statistics.median(ordered):,.{digits}f}"
    return middle if len(ordered) == 1 else f"{middle} ({ordered[0]:,.{digits}f} to {ordered[-1]:,.{digits}f})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def save_table(bench: Bench, name: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints it, and writes it as benchmarks/results holds it."""
    print_table(name, header, rows)
    with (bench.out / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def output_of(module: str, *arguments: str) -> str:
    return _run([sys.executable, "-m", f"benchmarks.{module}", *arguments])[0]


def _run(command: list[str]) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout, time.perf_counter() - start
