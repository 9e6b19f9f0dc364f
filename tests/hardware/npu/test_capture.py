"""Replayed runs equal ordinary ones bit for bit, on a graph that freezes numbers as a real one does."""

import gc
import weakref
from contextlib import closing, nullcontext

import pytest
import torch

from benchmarks import operations
from runner.check import steps
from runner.hardware.capture import Capture
from runner.hardware.devices import NpuDevice
from tests.check.test_checks import result_of, session_on
from tests.hardware.runs import OWN_PROJECT, completed, interrupted, stopping_at, trained_state
from tests.support import ROOT, TINY

slow = pytest.mark.slow
# An epoch has six whole batches and a short one. A stage's first four steps are ordinary ones.
SEVEN_STEPS = ("dataset.train_samples=52", "dataset.val_samples=4", "batch_size=8", "device=npu", "epochs=2")
OWN_MODEL = (*OWN_PROJECT, *(it for it in TINY if not it.startswith("model.")), *SEVEN_STEPS, "model=scaled")
RUN = (*TINY, *SEVEN_STEPS, "model=convnet", "model.blocks=2", "optimizer=sgd", "optimizer.lr=0.02")
GROWN = ("sparse.epochs_each_stage=[1,-1]",)
STRATEGIES = {
    "none": (),
    "width": (*GROWN, "sparse.rewarm=2", "sparse.cohort_lr=true"),
    "depth": GROWN,
    "compound": GROWN,
    "resolution": (*GROWN, "sparse.image_sizes=[6,8]", "sparse.shrink=crop"),
    "prune": ("sparse.sparsity=0.5", "sparse.start_epoch=0", "sparse.end_epoch=2"),
    "channels": ("sparse.start_epoch=1",),
    "lottery": ("sparse.rounds=1", "sparse.rewind_step=6", "epochs=1"),
    "rigl": ("sparse.sparsity=0.5", "sparse.every=3"),
}
LEVERS = ("ema.decay=0.9", "ema.every=2", "ema.warmup_epochs=1", "clip_grad_norm=1", "accumulate=2")


def assert_identical(run, expected):
    torch.testing.assert_close(trained_state(run), trained_state(expected), rtol=0, atol=0)
    assert run.checkpoint()["scaler"] == expected.checkpoint()["scaler"]
    assert torch.equal(*(it.checkpoint()["progress"]["mistakes"] for it in (run, expected)))
    assert [row["train_loss"] for row in run.metrics] == [row["train_loss"] for row in expected.metrics]


@pytest.fixture
def replays_of(chip, run_cli):
    """Runs with and without capture, and compares the two. Gives the number of replays, and the output."""

    def compare(*settings, capture="true"):
        ordinary, chip.replays = completed(run_cli(*settings, "capture=false")), 0
        run = completed(run_cli(*settings, f"capture={capture}"))
        assert_identical(run, ordinary)
        return chip.replays, run.output

    return compare


@pytest.fixture
def proven(monkeypatch):
    monkeypatch.setattr(NpuDevice, "has_replayed", True)


def test_the_graph_freezes_numbers_and_refuses_to_wait(chip):
    values, number, graph = torch.ones(2).to("npu"), torch.tensor(2.0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = values.add_(1) * number
        for waits in (result.cpu, result[0].item, result.nonzero, lambda: torch.ones(1).to("npu")):
            with pytest.raises(RuntimeError, match="not permitted"):
                waits()
    assert values.tolist() == [1, 1]
    number.fill_(10)
    graph.replay()
    graph.replay()
    assert (values.tolist(), result.tolist()) == ([3, 3], [6, 6])


def test_with_muon_masks_a_loss_scale_and_every_lever(replays_of):
    settings = (*RUN, "model.blocks=1", "sparse=prune", *STRATEGIES["prune"], *LEVERS, "amp=O2", "optimizer=muon")
    # The passes replay from the third of 12 whole batches on, and Muon from the third of 14 steps.
    assert replays_of(*settings, "scheduler.warmup_epochs=1")[0] == 10 + 12


@slow
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_under_every_strategy_and_level(replays_of, strategy, level):
    optimizer = "muon" if level in ("O1", "O3") else "sgd"
    settings = (*RUN, f"sparse={strategy}", *STRATEGIES[strategy], f"amp={level}", f"optimizer={optimizer}")
    assert replays_of(*settings)[0] >= 8


@slow
@pytest.mark.parametrize(
    "settings",
    [
        ("optimizer=adamw", "amp=O1", "amp.dtype=float16", "amp.loss_scale=dynamic"),
        ("optimizer=npu_fused_sgd", "amp=O2", *LEVERS),
        ("optimizer=npu_fused_adam", "task.class_weights=balanced", "freeze=stem"),
        tuple(f"dataset.augment.{it}" for it in ("crop=resized", "erasing=0.5", "mixup=1", "cutmix=1")),
    ],
    ids=lambda settings: settings[0],
)
def test_with_other_optimizers_and_batches(replays_of, settings):
    assert replays_of(*RUN, *settings)[0] == 10


@slow
def test_with_a_teacher(replays_of, run_cli):
    teacher = completed(run_cli(*RUN, "device=cpu", "epochs=1")).folder
    assert replays_of(*RUN, "task=distillation", f"task.teacher={teacher}")[0] == 10


@slow
def test_with_a_users_transformer_task_and_dataset(replays_of):
    own = ("--config-dir", ROOT / "examples/language_model", "recipe=bytes", f"dataset.root={ROOT / 'README.md'}")
    trial = ("epochs=1", "batch_size=2", "limit_train_batches=6", "limit_val_batches=1", "workers=0", "device=npu")
    assert replays_of(*own, *trial)[0] == 4


@slow
def test_overflows_are_skipped_in_replays_and_prove_nothing_before_them(replays_of, monkeypatch):
    monkeypatch.setattr("runner.hardware.scaling.INITIAL_SCALE", 2.0**20)
    monkeypatch.setattr("runner.hardware.scaling.CLEAN_STEPS_TO_DOUBLE", 2)
    _, output = replays_of(*RUN, "amp=O2", "amp.dtype=float16", "optimizer=muon", "epochs=4")
    assert "Replaying the forward and backward passes, within 0 of" in output


@slow
def test_a_stopped_run_goes_on_exactly(chip, run_cli):
    settings = (*OWN_MODEL, "optimizer=muon", "model.how=buffer_in_place")
    with stopping_at(6):
        stopped = interrupted(run_cli(*settings, "capture=true"), 6)
    chip.replays = 0
    resumed = completed(run_cli(f"resume={stopped.folder}"))
    assert chip.replays == 4 + 6
    assert_identical(resumed, completed(run_cli(*settings)))


def test_a_users_strategy_optimizer_and_schedule_act_at_every_step(replays_of):
    replays, output = replays_of(*OWN_MODEL, "sparse=meddling", "optimizer=lagging", "scheduler=jagged", "epochs=3")
    assert replays == 3 * 4  # each epoch has a recording of its own
    assert output.count("means a new recording") == 1


@slow
def test_a_model_that_evaluation_changes_is_recorded_again(replays_of):
    assert replays_of(*OWN_MODEL, "model.how=each_epoch")[0] == 2 * 4


@slow
def test_results_that_stay_infinite_end_the_trial(chip, run_cli, monkeypatch):
    monkeypatch.setattr("runner.hardware.capture._MOST_TRIALS", 3)
    run = run_cli(*OWN_MODEL, "model.how=not_finite", "capture=true")
    assert run.code == 1 and "a replay cannot be checked" in run.output


def test_a_recording_keeps_what_it_reads_from_a_cache(chip):
    cache = [torch.ones(2).to("npu")]
    device, alive = NpuDevice(), weakref.ref(cache[0])
    with closing(device):
        capture = Capture(True, device)
        for _ in range(4):
            capture.run("a product", lambda inputs: inputs * cache[0], torch.ones(2).to("npu"), reads=())
        capture._recordings["a product"]._launch = None  # the simulated graph holds its arguments, unlike a real one
        cache.clear()
        gc.collect()
        assert alive() is not None


def test_uploads_and_recordings_never_share_a_stream(chip, monkeypatch):
    used = []
    monkeypatch.setattr(torch.npu, "stream", lambda stream: used.append(stream) or nullcontext())
    with closing(NpuDevice()) as device, device.aside():
        device.upload(torch.ones(1))
    assert len(set(used)) == 2


REASONS = {
    **dict.fromkeys(("attribute", "class_attribute", "global_variable", "closure"), "changes a Python value"),
    **dict.fromkeys(("generator", "host_tensor", "replaced_buffer", "own_generator"), "changes a Python value"),
    **dict.fromkeys(("late_import", "tensor_attribute", "gradient_hook"), "changes a Python value"),
    **dict.fromkeys(("python_random", "torch_random"), "draws random numbers on the host"),
    **dict.fromkeys(("item", "mask"), "the host needs a value from the card"),
    "upload": "moves a tensor between the host and the card",
    "clock": "differ from step to step",
}
QUICK = ("global_variable", "python_random", "item", "clock")


@pytest.mark.parametrize("how", [it if it in QUICK else pytest.param(it, marks=slow) for it in REASONS])
def test_a_model_that_a_replay_would_get_wrong_is_refused(chip, run_cli, how):
    run = run_cli(*OWN_MODEL, f"model.how={how}", "capture=true")
    assert (run.code, chip.replays) == (1, 0)
    assert REASONS[how] in run.output
    assert "Traceback" not in run.output


@pytest.mark.parametrize("part", ["task=warming", pytest.param("model.how=attribute", marks=slow)])
def test_under_auto_it_runs_as_ever_and_a_line_says_why(replays_of, proven, part):
    replays, output = replays_of(*OWN_MODEL, part, capture="auto")
    assert replays == 0
    assert output.count("Steps are not recorded: it changes a Python value") == 1


def test_auto_records_only_where_replays_have_run_on_hardware(chip, run_cli, monkeypatch):
    completed(run_cli(*OWN_MODEL, "epochs=1"))
    assert chip.replays == 0
    monkeypatch.setattr(NpuDevice, "has_replayed", True)
    completed(run_cli(*OWN_MODEL, "epochs=1"))
    assert chip.replays == 4


def failing(graph):
    raise RuntimeError("Cannot run aclop operators during NPU graph capture.")


def stale(graph):
    """Its first replay is right, and it never runs again."""
    stale.replay(graph)
    graph._launches = []


@pytest.mark.parametrize(
    ("fault", "reason"), [(stale, "a replay differs"), pytest.param(failing, "failed (Cannot run aclop", marks=slow)]
)
def test_a_faulty_graph_is_found_out_and_leaves_no_trace(replays_of, proven, monkeypatch, fault, reason):
    stale.replay = torch.npu.NPUGraph.replay
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", fault)
    assert reason in replays_of(*OWN_MODEL, "model.how=buffer_in_place", "epochs=1", capture="auto")[1]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("device=cpu", "only a CUDA GPU or an NPU"),
        pytest.param("compile=true", "it is compiled", marks=slow),
        pytest.param("devices=2 device=cpu", "several ranks", marks=slow),
    ],
)
def test_what_can_never_be_recorded_is_refused_before_the_first_step(chip, run_cli, setting, reason):
    run = run_cli(*OWN_MODEL, *setting.split(), "capture=true")
    assert run.code == 1
    assert reason in run.output
    assert not (run.folder / "checkpoint.pth.tar").exists()


@slow
@pytest.mark.parametrize(("setting", "most"), [("capture=false", 180), ("capture=true", 15)])
def test_the_host_dispatches_few_operations_for_a_step(chip, setting, most):
    assert 5 < operations.count("npu", setting).total() / operations.STEPS <= most


@slow
def test_the_check_reports_on_replays_and_on_resized_crops(chip, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "SIZES", steps.SIZES[:1])
    monkeypatch.setattr(steps, "_ROUND_SECONDS", 0)
    session = session_on("npu", tmp_path)
    results = {name: result_of(session, name) for name in ("device", "input.resized", "capture")}
    assert {result["status"] for result in results.values()} == {"passed"}, results
    assert results["capture"]["message"].startswith("replays agree within 0, and are ")
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", lambda graph: None)
    result = result_of(session, "capture")
    assert result["status"] == "failed" and "a replay differs" in result["message"]
