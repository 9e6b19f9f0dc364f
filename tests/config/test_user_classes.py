"""Any group takes a user's class from the folder given with --config-dir."""

import shutil
import sys

import pytest
import torch

from tests.support import ROOT, TINY

EXAMPLE = ROOT / "examples" / "own_project"
PLUGINS = """
import torch
from runner.hardware.devices import Device
from runner.hardware.precision import Precision
from runner.sparse.stages import Stage, Strategy

class TwoHalves(Strategy):
    def plan(self, setting):
        return [Stage(name, setting.total_steps // 2, setting.batch_size) for name in ("first", "second")]

class Halving:
    def __call__(self, done, total):
        return 0.5 ** int(done)

class Labelled(Device):
    def versions(self):
        return {"firmware": "7"}

def plain():
    return Precision()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "plugins", raising=False)
    (tmp_path / "plugins.py").write_text(PLUGINS)

    def add(group, text):
        (tmp_path / group).mkdir(exist_ok=True)
        (tmp_path / group / "mine.yaml").write_text(text)
        return "--config-dir", tmp_path, f"{group}=mine"

    return add


def test_worked_example_grows_resumes_and_evaluates(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = run_cli("--config-dir", EXAMPLE, "recipe=stripes_width")
    # Stem 10w, four blocks of 9w^2 + 3w, head 2w + 2.
    assert [stage["params"] for stage in run.summary["stages"]] == [36 * w * w + 24 * w + 2 for w in (8, 16, 32)]
    assert run.summary["val_acc1"] > 90
    assert run_cli(f"resume={run.folder}", "epochs=5").code == 0

    assert "Name it on the command line" in run_cli("mode=eval", f"weights={run.folder}").output
    named = ("--config-dir", EXAMPLE, "model=shapenet", "dataset=stripes")
    assert run_cli("mode=eval", f"weights={run.folder}", *named).summary["val_acc1"] == run.summary["best_acc1"]

    (tmp_path / "alone").mkdir()
    lone_file = shutil.copy(run.folder / "checkpoint.pth.tar", tmp_path / "alone")
    assert "uses the class shapes." in run_cli(f"resume={lone_file}").output


def test_optimizer(run_cli, project):
    run = run_cli(*TINY, *project("optimizer", "_target_: torch.optim.RMSprop\nlr: 0.003"), "sparse=width")
    assert run.checkpoint()["optimizer"]["state"]["head.weight"]["square_avg"].shape == (10, 16)


@pytest.mark.parametrize(
    "text", ["_target_: torch.optim.lr_scheduler.ExponentialLR\ngamma: 0.5", "_target_: plugins.Halving"]
)
def test_scheduler(run_cli, project, text):
    run = run_cli(*TINY, *project("scheduler", text), "optimizer.lr=0.08")
    assert [float(row["lr"]) for row in run.metrics] == pytest.approx([0.08, 0.04, 0.02])


def test_strategy(run_cli, project):
    run = run_cli(*TINY, *project("sparse", "_target_: plugins.TwoHalves"))
    assert [(row["stage"], row["step"]) for row in run.metrics] == [("0", "4"), ("0", "6"), ("1", "10"), ("1", "12")]


def test_device_and_amp(run_cli, project):
    device, amp = project("device", "_target_: plugins.Labelled"), project("amp", "_target_: plugins.plain")
    run = run_cli(*TINY, *device, amp[-1], "epochs=1")
    assert (run.summary["versions"]["firmware"], run.summary["amp"]) == ("7", "O0")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("_target_: nowhere.Net", "No module named 'nowhere'"),
        ("_target_: torch.nn.Linear\nin_feature: 3", "Did you mean in_features?"),
        ("_target_: torch.nn.Linear", "missing a required argument"),
        ("_target_: torch.nn.Flatten", "the dataset has 10 classes"),
        ("width: 3", "needs either `_target_"),
    ],
)
@pytest.mark.slow_after(2)
def test_faulty_model_is_explained(run_cli, project, text, expected):
    run = run_cli(*(override for override in TINY if not override.startswith("model.")), *project("model", text))
    assert run.code == 1
    assert expected in run.output


def test_weights_file_cannot_choose_code_to_run(run_cli, tmp_path):
    content = run_cli(*TINY, "epochs=1").checkpoint()
    content["config"]["model"] = {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}
    torch.save(content, tmp_path / "foreign.pth.tar")
    assert run_cli("mode=eval", f"weights={tmp_path / 'foreign.pth.tar'}").code == 1
    assert run_cli(f"resume={tmp_path / 'foreign.pth.tar'}").code == 1
    assert not (tmp_path / "ran").exists()


def test_a_recipes_own_optimizer_gets_every_value_that_the_config_shows(run_cli, tmp_path):
    (tmp_path / "recipes").mkdir()
    text = "optimizer:\n  _target_: torch.optim.RMSprop\n  momentum: 0.9\noptimizer.lr: 0.1\nsteps: 1\n"
    (tmp_path / "recipes" / "mine.yaml").write_text(text)
    run = run_cli(*TINY, "--config-dir", tmp_path, "recipe=mine", "epochs=1")
    assert run.summary["steps"] == 4  # epochs on the command line replaces the recipe's steps
    group = run.checkpoint()["optimizer"]["param_groups"][0]
    assert (group["initial_lr"], group["momentum"], group["alpha"]) == (0.1, 0.9, 0.99)
