"""A wrong command line is refused in a line or two, before any work."""

import subprocess
import sys

import pytest

from tests.support import ROOT, TINY


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("sparse=dept", "Did you mean depth?"),
        ("sprase=depth", "Did you mean sparse?"),
        ("recipe=nope", "--help lists the choices"),
        ("amp=02", "Did you mean O2?"),
        ("amp=o1", "Did you mean O1?"),
        ("model=resnet_50", "Did you mean resnet50?"),
        ("recipe=lotery_lenet", "Did you mean lottery_lenet?"),
        ("epoch=3", "Did you mean epochs?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer.momentun=0.5", "Did you mean optimizer.momentum?"),
        ("+optimizer.momentun=0.5", "Did you mean optimizer.momentum?"),
        ("optimizer=adam optimizer.momentum=0.5", "belongs to optimizer=sgd"),
        ("sparse.sparsity=0.5", "belongs to sparse=prune"),
        ("mode=evl", "Did you mean eval?"),
        ("epochs=ten", "whole number"),
        ("epochs=2.5", "whole number"),
        ("epochs=true", "whole number"),
        ("epochs=0", "nothing to train"),
        ("steps=0", "nothing to train"),
        ("batch_size=0", "at least 1"),
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("dataset.val_fraction=1", "below 1"),
        ("compile=reduce-overhead accumulate=2", "max-autotune-no-cudagraphs"),
        ("batch_size=4 accumulate=8", "Raise batch_size to 8"),
        ("sparse=width sparse.epochs_each_stage=[10,20,-1] epochs=30", "31 or more"),
        ("sparse=width sparse.epochs_each_stage=[1,1,1] epochs=4", "sums to 3"),
        ("sparse=width sparse.epochs_each_stage=3", "a list"),
        ("model=resnet20 model.depth=21", "Did you mean 20?"),
        ("model=torchvision", "model.name="),
        ("scheduler=multistep scheduler.milestones=[5,2]", "[2,5]"),
        ("mode=eval", "weights=FILE"),
        ("mode=eval weights=/no/such/file", "does not exist"),
        ("seed=0,1", "Add -m"),
        ("--epochs 3", "key=value"),
        ("epochs 3", "key=value"),
        ("--config-dir /no/such/folder", "not a folder"),
        ("seed=${nothing}", "nothing"),
        ("sparse=null", "Use sparse=none"),
        ("~epochs", "cannot be removed"),
    ],
)
def test_refused_with_the_cure(run_cli, arguments, expected):
    run = run_cli(*arguments.split())
    assert run.code == 1
    assert expected in run.output
    assert len(run.output.strip().splitlines()) <= 2
    assert not run.folder.exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model=torchvision", "model.name=resnet81"], "Did you mean resnet18?"),
        (["model=torchvision", "model.name=squeezenet1_1"], "cannot take 3x8x8 images"),
        (["model=mlp_bn", "batch_size=1"], "one sample at a time"),
    ],
)
@pytest.mark.slow_after(1)
def test_model_that_cannot_work_is_refused_before_step_one(run_cli, arguments, expected):
    run = run_cli(*(override for override in TINY if not override.startswith("model.")), *arguments)
    assert run.code == 1
    assert expected in run.output
    assert "Traceback" not in run.output
    assert not list(run.folder.glob("*.tar"))
    assert run_cli(*TINY, "epochs=1", folder=run.folder).code == 0


def test_help_and_config_errors_do_not_load_torch(tmp_path):
    script = (
        "import sys; from runner.cli import main\n"
        "codes = [main(['--help']), main(['epochs=-1']), main(['sparse=dept']), main(['resume=nowhere'])]\n"
        "print(codes, [name for name in ('torch', 'matplotlib', 'tensorboard') if name in sys.modules])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    *help_lines, verdict = result.stdout.splitlines()
    assert verdict == "[0, 1, 1, 1] []"
    assert len(help_lines) <= 30
    assert any(line.split()[:2] == ["sparse", "auto"] for line in help_lines)
