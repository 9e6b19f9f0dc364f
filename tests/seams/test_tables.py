"""A new option is one module, one YAML file and one table entry."""

import re

import pytest
import yaml

from runner.config.catalog import default_option, option_files
from runner.config.groups import GROUPS
from tests.hardware.runs import completed
from tests.seams.kit import column

MODULE = """
from dataclasses import dataclass

import numpy as np
import torch

from runner.utils.bounds import PositiveInt
from runner.data.images import ArrayImages, Corpus
from runner.optim.options import OptimizerOptions
from runner.reporting.logger import Logger
from runner.sparse.stages import Stage, Strategy
from runner.tasks.classification import Classification


@dataclass(frozen=True)
class Counted:
    kind: str
    count: PositiveInt = 1


def dataset():
    images = ArrayImages(np.zeros((6, 4, 4, 3), np.uint8), np.arange(6) % 2)
    return Corpus(("even", "odd"), images, images)


def optimizer(lr):
    return lambda groups: torch.optim.Adagrad(groups, lr)


class Parts(Strategy):
    def __init__(self, count):
        self.count = count

    def plan(self, setting):
        return [Stage("part", 1, setting.batch_size)] * self.count


class Constant(Classification):
    def __init__(self, options):
        super().__init__()
        self.count = options.count

    def loss(self, outputs, batch):
        return 0 * outputs.sum() + self.count


class Shout(Logger):
    def finish(self, summary):
        print("SHOUT", summary["steps"])
"""
NEW = {
    "dataset": ("runner.data.options:DatasetOptions", "newcomer:dataset", {}),
    "optimizer": ("newcomer:OptimizerOptions", "newcomer:optimizer", {"lr": 0.5}),
    "sparse": ("newcomer:Counted", "newcomer:Parts", {"count": 2}),
    "task": ("newcomer:Counted", "newcomer:Constant", {"count": 7}),
    "logger": ("runner.config.groups:NoOptions", "newcomer:Shout", {}),
}


def test_a_new_option_of_each_group_trains_and_has_its_settings_checked(run_cli, tmp_path, monkeypatch):
    (tmp_path / "newcomer.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    for group, (settings, builder, values) in NEW.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "new.yaml").write_text(yaml.safe_dump({"kind": "new", **values}))
        monkeypatch.setitem(GROUPS[group].options, "new", (settings, builder))
    chosen = ("--config-dir", tmp_path, "model=toy", "device=cpu", "workers=0", *(f"{group}=new" for group in NEW))
    run = completed(run_cli(*chosen))
    assert column(run, "train_loss") == [7, 7] and "SHOUT 2" in run.output
    assert (
        run.checkpoint()["classes"] == ["even", "odd"]
        and "sum" in run.checkpoint()["optimizer"]["state"]["stem.weight"]
    )
    assert (
        "sparse.count=0 is not valid: it must be a whole number, at least 1"
        in run_cli(*chosen, "sparse.count=0").output
    )


@pytest.mark.parametrize("group", GROUPS)
def test_the_table_and_the_yaml_files_name_the_same_options(group):
    texts = "".join(path.read_text() for path in option_files(group).values())
    kinds = GROUPS[group].options.keys() - {"custom"} | {default_option(group)} & {"auto"}
    assert set(re.findall(rf"/settings/{group}/(\w+)", texts)) == kinds
    assert all(callable(GROUPS[group].builder(kind)) and GROUPS[group].settings(kind) for kind in GROUPS[group].options)
