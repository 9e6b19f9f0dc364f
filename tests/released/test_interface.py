"""The config keys, import paths and base classes of release 0.1.0 still work."""

import json
import pkgutil

import pytest

from tests.released.kit import PROJECT, recorded

INTERFACE, RUNS = recorded("interface"), recorded("runs")
OPTIONS = INTERFACE["options"]
DOCUMENTED = (
    "runner.cli:main",
    "runner.imagenet:main",
    "runner.report:main",
    "runner.hardware.devices:Accelerator",
    "runner.hardware.devices:Device",
    "runner.hardware.precision:Precision",
    *(
        f"runner.sparse:{name}"
        for name in ("sparse_model_width", "sparse_model_depth", "growth_state", "restore_growth")
    ),
    *(
        f"runner.sparse.stages:{name}"
        for name in ("Strategy", "RunFacts", "Stage", "ModelState", "LiveWeights", "StepHook")
    ),
    "runner.errors:UserError",
)
# The keys that an option leaves for the user to fill in.
REQUIRED = {"torchvision": ["model.name=alexnet"]}


@pytest.fixture
def refusal(run_cli, tmp_path):
    """What a command is refused for, or None. Its folder is taken, which stops it after the checks, before any work."""
    taken = tmp_path / "taken"
    taken.mkdir()
    (taken / "checkpoint.pth.tar").touch()

    def check(*overrides):
        run = run_cli(*overrides, folder=taken)
        assert run.code == 1, run.output
        return None if "already holds a run" in run.output else run.output

    return check


def spelled_out(keys):
    return [f"{key}={json.dumps(value)}" for key, value in keys.items()]


@pytest.mark.parametrize(("override", "key"), [("batch_size=0", "batch_size"), ("+sparse.colour=red", "colour")])
def test_the_checks_come_before_the_folder(refusal, override, key):
    assert key in refusal(override)


def test_every_setting_is_accepted(refusal):
    assert refusal(*spelled_out(INTERFACE["settings"])) is None


@pytest.mark.parametrize("turn", range(max(map(len, OPTIONS.values()))))
def test_every_option_is_accepted_with_all_its_keys(refusal, turn):
    """Composing is slow, so each command tries an option of every group."""
    overrides = []
    for group, options in OPTIONS.items():
        # The NPU's optimizers go first, with the devices that can run them.
        names = sorted(options, key=lambda name: "npu" not in name and name != "auto")
        for name in names[turn : turn + 1]:
            overrides += [f"{group}={name}", *spelled_out(options[name]), *REQUIRED.get(name, [])]
    assert refusal(*overrides) is None


def test_every_word_is_accepted(refusal):
    unsaid = {key: list(words) for key, words in INTERFACE["words"].items() if key != "mode"}
    for option in ["width"] * 3 + ["prune", "lottery"] * 2:
        keys = [key for key in unsaid if key in OPTIONS["sparse"][option] or not key.startswith("sparse.")]
        chosen = {key: unsaid[key].pop() for key in keys if unsaid[key]}
        assert refusal(f"sparse={option}", "ema.decay=0.9", *spelled_out(chosen)) is None
    assert not any(unsaid.values())


def test_every_recipe_is_offered(run_cli):
    assert set(INTERFACE["recipes"]) <= set(run_cli("--help").output.split())


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_name_imports(name):
    assert callable(pkgutil.resolve_name(name))


def test_a_users_strategy_and_device_are_called_as_before(run_cli):
    """test_runs.py compares the losses of the runs on a user's classes; this is what losses do not show."""
    run = run_cli("--config-dir", PROJECT, *RUNS["own_classes"]["arguments"].split())
    assert run.code == 0, run.output
    assert [(stage["name"], stage["params"]) for stage in run.summary["stages"]] == [("half", 55), ("whole", 107)]
    assert (run.summary["versions"]["firmware"], run.summary["peak_memory_bytes"]) == ("7", 4096)
    assert "a user's board" in run.output

    checkpoint = run.checkpoint()
    assert checkpoint["classes"] == ["top", "middle", "bottom"]
    assert [step for step, _ in checkpoint["memory"]["gradient_norms"]] == [1, 2, 3, 4, 5, 6] * 2
    assert checkpoint["masks"]["hidden.weight"].all(0).tolist() == [False] + [True] * 8
    moments = checkpoint["optimizer"]["state"]["hidden.weight"]["average"]
    for tensor in (checkpoint["state_dict"]["hidden.weight"], checkpoint["ema"]["hidden.weight"], moments):
        assert tensor.any(0).tolist() == [False] + [True] * 8
    assert run.checkpoint("stage_0.pth.tar")["architecture"]["shapes"]["hidden.bias"] == [4]
    assert run.checkpoint("model_best.pth.tar")["stage"] == 1
