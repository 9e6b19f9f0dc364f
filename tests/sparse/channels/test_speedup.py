"""`sparse.speedup`. No test reads a real clock: the runtime is a simulation, or its times are replaced by FLOPs."""

import copy
import itertools
import random
import re
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import runner
from runner.errors import UserError
from runner.models.residual import CifarResNet
from runner.sparse.channels.allocation import allocate
from runner.sparse.channels.latency import Timer
from runner.sparse.channels.options import ChannelsOptions
from runner.sparse.channels.strategy import ChannelPruning
from runner.sparse.stages import ModelState
from runner.weights import onnx_file
from runner.weights.signature import Signature
from tests.hardware.runs import SHORT, completed, interrupted, stopping_at
from tests.sparse.channels.test_cuts import built, facts_of
from tests.sparse.channels.test_runs import ON_CPU, shapes

IMAGES = torch.zeros(2, 3, 8, 8)


def layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def by_weights(model):
    """Seconds for each layer, in a runtime that waits for memory. FLOPs would favour other layers."""
    return [1e-8 * layer.weight.numel() for layer in layers(model)]


def by_layers(model):
    return [1e-3 + 1e-9 * layer.weight.numel() for layer in layers(model)]


@pytest.fixture
def cut_in(monkeypatch):
    """Cuts for a runtime with a cost that its profile does not show, on a machine whose speed keeps changing."""
    now, chance = [0.0], random.Random(0)
    monkeypatch.setattr("runner.weights.latency.perf_counter", lambda: now[0])

    def cut(times, model, speedup, cuts=1):
        def whole(model):
            return sum(times(model)) + 5e-4

        @contextmanager
        def serve(self, model):
            def run(inputs):
                now[0] += whole(model) * (1 + int(now[0]) % 2) * (5 if chance.random() < 0.05 else 1)

            yield run, lambda: times(model)

        monkeypatch.setattr(Timer, "_in_torch", serve)
        strategy = ChannelPruning(ChannelsOptions(speedup=speedup, runtime="torch", score="magnitude", cuts=cuts))
        strategy.plan(facts_of(model, IMAGES))
        state = strategy.begin(ModelState(copy.deepcopy(model.state_dict())))
        for index in range(1, cuts):
            state = strategy.enter(state, index)
        small = built(model, state)
        return small, whole(model) / whole(small), state.memory["speedup"]

    return cut


@pytest.mark.parametrize("speedup", [1.5, 3, 6])
def test_the_cut_has_the_speed_up_that_was_asked_for_and_little_more(cut_in, speedup):
    torch.manual_seed(0)
    small, real, reported = cut_in(by_weights, CifarResNet(depth=8, width=64), speedup)
    assert speedup <= real <= 1.12 * speedup and reported == pytest.approx(real, rel=0.01)
    assert small.layer3[0].conv1.out_channels / 256 < small.layer1[0].conv1.out_channels / 64


def test_whole_blocks_go_where_a_layer_costs_the_same_at_any_width_and_more_is_refused(cut_in):
    model = CifarResNet(depth=14)
    small, real, _ = cut_in(by_layers, model, 1.2)
    assert real >= 1.2 and len(layers(small)) == len(layers(model)) - 4
    assert small(IMAGES).shape == (2, 10)
    with pytest.raises(UserError, match="speedup=2 is out of reach") as refusal:
        cut_in(by_layers, model, 2)
    # Of its 16 layers, three blocks of two can go.
    most = float(re.search(r"is (\d\.\d+)", str(refusal.value))[1])
    assert most == pytest.approx(16.5 / 10.5, rel=0.04) and cut_in(by_layers, model, most)[1] >= most


def test_a_later_cut_can_remove_the_block_behind_one_that_is_gone(cut_in):
    small, real, _ = cut_in(by_layers, CifarResNet(depth=20), 2.05, cuts=2)
    assert real >= 2.05 and len(layers(small)) == 22 - 6 * 2


def test_a_model_that_no_cut_makes_faster_is_refused(cut_in):
    with pytest.raises(UserError, match="No cut makes the model faster"):
        cut_in(by_layers, CifarResNet(depth=8), 1.1)


def test_the_model_is_timed_at_the_size_that_it_is_scored_at(run_cli, timed, monkeypatch):
    seen, serve = set(), Timer._in_torch
    monkeypatch.setattr(Timer, "_in_torch", lambda self, model: seen.add(self._inputs.shape) or serve(self, model))
    cut = ("sparse=channels", "sparse.speedup=1.5", "sparse.runtime=torch", "sparse.timed_batch=5")
    completed(run_cli(*SHORT, "model.blocks=1", "dataset.train_size=4", "epochs=2", *cut))
    assert seen == {(5, 3, 8, 8)}


def test_the_block_that_matters_least_goes_first():
    def cost(sizes, only):
        return sum(sizes[f"block {name}"] * (100 + sizes[name]) for name in "ab")

    scores, allowed = {"a": torch.ones(4), "b": torch.ones(4) / 2}, dict.fromkeys("ab", (4, 2))
    sizes = allocate(scores, allowed, cost, 110, {"block a": ["a"], "block b": ["b"]})
    assert (sizes["block a"], sizes["a"], sizes["block b"]) == (1, 4, 0)


def test_onnxruntimes_profile_has_a_time_for_each_layer(tmp_path):
    model, graph = CifarResNet(depth=8, width=32), Signature(torch.zeros(3, 3, 32, 32))
    onnx_file.write(model, graph, tmp_path / "model.onnx", 14)
    times = onnx_file.layer_times(tmp_path / "model.onnx", graph.probe(3), 2)
    assert len(times) == len(layers(model)) and all(times[:-1])


@pytest.fixture
def timed(monkeypatch):
    """The runtimes are real, but a whole model's time is its share of the FLOPs. Holds each size that was timed."""
    sizes_timed = []

    def share_at(self, channels, sizes):
        sizes_timed.append(sizes)
        return channels.flops(sizes) / channels.flops({})

    shares = itertools.cycle([1, 0.6, 0.3, 0.2, 0.1, 0.05])
    monkeypatch.setattr(Timer, "_share_at", share_at)
    monkeypatch.setattr(Timer, "_share", lambda *_, **__: next(shares))
    return sizes_timed


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_run_reports_its_speed_up_and_a_resume_does_not_time_again(run_cli, timed, device, runtime):
    command = (*SHORT, "model.width=32", "model.blocks=2", f"device={device}", "epochs=3", "sparse=channels")
    with stopping_at(3):
        stopped = interrupted(run_cli(*command, "sparse.speedup=2", f"sparse.runtime={runtime}"), 3)
    before, _ = shapes(stopped), timed.clear()
    run = completed(run_cli(f"resume={stopped.folder}"))
    assert not timed and shapes(run) == before
    assert run.summary["speedup"] == pytest.approx(1 / run.summary["flops_kept"]) and run.summary["speedup"] >= 2
    assert f"{run.summary['speedup']:.2f} times as fast in {runtime}" in stopped.output


@pytest.mark.slow
def test_a_model_without_a_middle_block_is_exported_and_grows_back(run_cli, timed, monkeypatch):
    dense = completed(run_cli(*SHORT, "model=resnet20", "model.width=8", "epochs=1"))
    gone = {"layer1.1": 0, "layer3.1": 0}
    monkeypatch.setattr(Timer, "fit", lambda _, channels, *rest: (dict.fromkeys(channels.blocks, 1) | gone, 1.2))
    run = completed(run_cli(f"weights={dense.folder}", *ON_CPU, "epochs=1", "sparse=channels", "sparse.speedup=1.2"))
    model = runner.load_model(run.folder)
    assert [len(layers(block)) for block in (*model.layer1, *model.layer3)] == [2, 0, 2, 3, 0, 2]

    times = [1.0, 2.0, 3.0, 8.0]  # of the two files, and then of the uncut model in their runtimes
    monkeypatch.setattr("runner.modes.export_table.latencies_ms", lambda runs, _: dict(zip(runs, times, strict=True)))
    export = completed(run_cli("mode=export", f"weights={run.folder}"))
    assert [row["speedup"] for row in export.summary["exports"]] == [3, 4] and "4.00x" in export.output

    grown = completed(run_cli(f"weights={run.folder}", *ON_CPU, "epochs=1", "sparse=compound"))
    assert shapes(grown) == shapes(dense)
    assert grown.summary["before"]["val_loss"] == pytest.approx(run.summary["val_loss"])


@pytest.mark.parametrize(
    ("options", "words"),
    [({"speedup": 2, "flops": 0.5}, "Give only one"), ({"runtime": "torch"}, "Add sparse.speedup")],
)
def test_settings_that_would_be_ignored_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        ChannelsOptions(**options)
