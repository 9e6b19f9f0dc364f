"""Compares runs and sweeps, finished or not: a table, results.csv and a plot of accuracy against time."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.errors import UserError
from runner.reporting.comparison import compare
from runner.reporting.results import SWEEP_FILE, find_runs, read_run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or a folder with runs under it")
    parser.add_argument(
        "--out", type=Path, help="where the files go (default: a lone sweep's folder, or outputs/report)"
    )
    options = parser.parse_args(arguments)
    try:
        print(report(options.folders, options.out))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def report(folders: Sequence[Path], out: Path | None = None) -> str:
    runs = [read_run(folder) for folder in find_runs(folders)]
    if not runs:
        raise UserError(f"No runs in {', '.join(map(str, folders))}: no folder there has summary.json or metrics.csv.")
    if out is None:
        out = folders[0] if len(folders) == 1 and (folders[0] / SWEEP_FILE).is_file() else Path("outputs/report")
    try:
        return compare(runs, out)
    except OSError as error:
        raise UserError(f"Cannot write to {out} ({error.strerror}). Choose another folder with --out.") from None
