"""Runs timm's train.py with the flags that follow its path, and prints the last epoch's figures."""

import csv
import json
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.argv = [*sys.argv[1:], f"--output={folder}", "--experiment=run"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        rows = list(csv.DictReader(Path(folder, "run", "summary.csv").read_text().splitlines()))
    print(json.dumps({"epochs": [{"val_acc1": float(row["eval_top1"])} for row in rows]}))
