import copy

import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.hardware.base import Device
from runner.hardware.options import DeviceOptions
from runner.optim.options import SgdOptions
from tests.hardware.kit import (
    LEVELS,
    Dot,
    assert_same,
    batch,
    conv_net,
    engine_for,
    options_of,
    rebuilt,
    step_with_gradient,
    train_step,
)

FULL, HALF = "full", "half"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("level", "overrides", "conv", "norm", "activations", "updated"),
    [
        ("O0", {}, FULL, FULL, FULL, FULL),
        ("O1", {}, FULL, FULL, HALF, FULL),
        ("O2", {}, HALF, FULL, HALF, FULL),
        ("O2", {"keep_batchnorm_fp32": False}, HALF, HALF, HALF, FULL),
        ("O2", {"master_weights": False}, HALF, FULL, HALF, HALF),
        ("O3", {}, HALF, HALF, HALF, HALF),
        ("O3", {"keep_batchnorm_fp32": True}, HALF, FULL, HALF, HALF),
        ("O3", {"master_weights": True}, HALF, HALF, HALF, FULL),
    ],
)
def test_each_level_has_apexs_dtypes(opened, dtype, level, overrides, conv, norm, activations, updated):
    real = {FULL: torch.float32, HALF: getattr(torch, dtype)}
    model, seen, made = conv_net(), [], []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))

    def make(groups):
        made.append(torch.optim.SGD(groups, lr=0.1, momentum=0.9))
        return made[0]

    engine = engine_for(model, opened, level, amp={"dtype": dtype, **overrides}, make_optimizer=make)
    train_step(engine, *batch(0))

    assert model[0].weight.dtype == real[conv]
    assert model[1].weight.dtype == model[1].running_var.dtype == real[norm]
    assert seen == [real[activations]]
    assert engine.parameters["0.weight"].dtype == engine.state_tensors["0.weight"].dtype == real[updated]
    assert made[0].state[engine.parameters["0.weight"]]["momentum_buffer"].dtype == real[updated]
    assert engine.forward(batch(0)[0]).dtype == torch.float32
    saved = [*engine.weights().values(), engine.optimizer_state()["state"]["0.weight"]["momentum_buffer"]]
    assert {tensor.dtype for tensor in saved} == {torch.float32, torch.int64}
    assert all(tensor.device.type == "cpu" and tensor.is_contiguous() for tensor in saved)


@pytest.mark.parametrize(("kind", "plain"), [("sgd", "SGD"), ("adam", "Adam"), ("adamw", "AdamW")])
def test_fp32_training_matches_a_plain_torch_loop(opened, kind, plain):
    model = conv_net()
    engine = engine_for(conv_net(), opened, optimizer=options_of(kind))
    momentum = {"momentum": 0.9} if kind == "sgd" else {}
    optimizer = getattr(torch.optim, plain)(model.parameters(), lr=0.02, weight_decay=0.01, **momentum)
    for seed in range(3):
        images, targets = batch(seed)
        train_step(engine, images, targets)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), targets).backward()
        optimizer.step()
    tolerance = 1e-5 if opened.kind == "cpu" else 5e-3
    torch.testing.assert_close(engine.weights(), dict(model.state_dict()), atol=tolerance, rtol=0)


@pytest.mark.parametrize("level", LEVELS)
def test_micro_batches_add_up_to_the_whole_batch(opened, level):
    amp = {"dtype": "float16", "loss_scale": 8.0}
    whole, split = (engine_for(conv_net(norm=False), opened, level, amp=amp) for _ in range(2))
    train_step(whole, *batch(0))
    train_step(split, *batch(0), parts=3)
    torch.testing.assert_close(split.weights(), whole.weights(), atol=3e-3, rtol=0)
    assert (whole.weights()["4.weight"] - conv_net(norm=False)[4].weight).abs().max() > 0.03


@pytest.mark.parametrize(("level", "expected"), [("O2", 1 - 8 * 2**-13), ("O3", 1.0)])
def test_masters_keep_updates_that_half_precision_rounds_away(opened, level, expected):
    model = Dot(1.0)
    engine = engine_for(model, opened, level, amp={"dtype": "float16", "loss_scale": 1.0})
    for _ in range(8):
        step_with_gradient(engine, 2**-13)
    assert engine.weights()["weight"].item() == model.weight.item() == expected


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
@pytest.mark.parametrize("level", LEVELS)
def test_a_rebuilt_engine_continues_exactly(opened, level, kind):
    if (level, kind) == ("O3", "adamw") and not opened.runs(torch.bfloat16):
        pytest.skip("Adam cannot update float16 weights")
    amp = {} if level == "O3" else {"dtype": "float16"}
    unbroken, resumed = (engine_for(conv_net(), opened, level, options_of(kind), amp=amp) for _ in range(2))
    for seed in range(4):
        train_step(unbroken, *batch(seed))
        train_step(resumed, *batch(seed))
        resumed = rebuilt(resumed, conv_net(), opened, level, options_of(kind), amp=amp)
    assert_same(resumed.weights(), unbroken.weights(), opened.kind)
    assert resumed.scaler_state() == unbroken.scaler_state()
    assert not torch.equal(resumed.weights()["0.weight"], conv_net()[0].weight)


def test_parameters_without_saved_state_start_fresh_beside_the_others(opened):
    model = nn.Sequential(Dot(1.0), nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[1].weight)
    state = {"0.weight": {"momentum_buffer": torch.tensor([[4.0]])}}
    options = SgdOptions(lr=0.25, momentum=0.5, weight_decay=0.0)
    engine = engine_for(model, opened, optimizer=options, optimizer_state=state)
    step_with_gradient(engine, 1.0)
    assert [weight.item() for weight in engine.weights().values()] == [1 - 0.25 * (0.5 * 4 + 1), 1 - 0.25]
    assert state["0.weight"]["momentum_buffer"].item() == 4


@pytest.mark.parametrize(("kind", "keys"), [("sgd", ["momentum_buffer"]), ("adam", ["exp_avg", "exp_avg_sq"])])
def test_moments_are_the_optimizers_live_state(opened, kind, keys):
    engine = engine_for(Dot(1.0, 1.0), opened, optimizer=options_of(kind))
    step_with_gradient(engine, 1.0, 1.0)
    for moment in engine.moments("weight"):
        moment[0, 0] = 0
    state = engine.optimizer_state()["state"]["weight"]
    assert [(state[key] == 0).tolist() for key in keys] == [[[True, False]]] * len(keys)
    assert engine.moments("absent") == []


def test_the_rate_is_the_configured_one_times_the_factor(opened):
    engine = engine_for(Dot(1.0), opened, optimizer=SgdOptions(lr=0.5, momentum=0.0, weight_decay=0.0))
    step_with_gradient(engine, 1.0, lr_factor=0.5)
    step_with_gradient(engine, 1.0, lr_factor=0.25)
    assert (engine.weights()["weight"].item(), engine.base_lr) == (1 - 0.25 - 0.125, 0.5)


@pytest.mark.parametrize(
    ("flags", "spared"),
    [
        ({}, []),
        ({"decay_norms": False}, ["1.weight", "1.bias"]),
        ({"decay_biases": False}, ["1.bias", "4.bias"]),
    ],
)
def test_norms_and_biases_can_be_spared_weight_decay(opened, flags, spared):
    groups = engine_for(conv_net(), opened, "O2", options_of("sgd"), grouping=SgdOptions(**flags)).optimizer_state()[
        "param_groups"
    ]
    decay = {name: group["weight_decay"] for group in groups for name in group["params"]}
    assert decay == {name: 0 if name in spared else 0.01 for name, _ in conv_net().named_parameters()}


@pytest.mark.parametrize("level", LEVELS)
def test_evaluating_other_weights_leaves_the_training_ones(opened, level):
    model = conv_net()
    engine = engine_for(model, opened, level)
    average = {name: tensor.float().clone() for name, tensor in engine.state_tensors.items()}
    train_step(engine, *batch(0))
    before, images = copy.deepcopy(model.state_dict()), batch(1)[0]
    with engine.evaluating(average) as logits_of:
        logits = logits_of(images)
    torch.testing.assert_close(logits.cpu(), conv_net().eval()(images), atol=0.03, rtol=0)
    assert not logits.requires_grad
    assert model.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.tied, self.auxiliary = nn.Linear(48, 3), *(nn.Linear(3, 3) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.tied.weight = self.first.weight
        self.register_buffer("offset", torch.ones(3))

    def forward(self, images):
        hidden = self.frozen(images.flatten(1)) + self.offset
        return {"out": self.tied(self.first(hidden)), "aux": self.auxiliary(hidden)}


@pytest.mark.parametrize("level", LEVELS)
def test_frozen_tied_and_unused_parameters(opened, level):
    engine = engine_for(Awkward(), opened, level, options_of("sgd"), amp={"loss_scale": 1.0})
    before = engine.weights()
    train_step(engine, *batch(0))
    after = engine.weights()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"first.weight", "first.bias", "tied.weight", "tied.bias"}
    assert torch.equal(after["tied.weight"], after["first.weight"])
    assert "frozen.weight" in engine.parameters
    assert list(engine.state_tensors) == list(after) == list(Awkward().state_dict())


def test_a_wholly_frozen_model_is_refused():
    with pytest.raises(UserError, match="nothing to train"):
        engine_for(conv_net().requires_grad_(False), Device())


def test_a_users_adam_is_refused_on_float16_weights():
    with pytest.raises(UserError, match=r"RAdam cannot update float16 weights.*master_weights"):
        engine_for(conv_net(), Device(), "O3", amp={"dtype": "float16"}, make_optimizer=torch.optim.RAdam)


def test_a_users_optimizer_resumes_exactly():
    unbroken, resumed = (engine_for(conv_net(), Device(), make_optimizer=torch.optim.NAdam) for _ in range(2))
    for seed in range(3):
        train_step(unbroken, *batch(seed))
        train_step(resumed, *batch(seed))
        resumed = rebuilt(resumed, conv_net(), Device(), make_optimizer=torch.optim.NAdam)
    assert_same(resumed.weights(), unbroken.weights())


class FlattensWithView(nn.Sequential):
    def forward(self, images):
        return self[1](self[0](images).view(len(images), -1))


def test_channels_last_is_chosen_only_where_it_helps_and_works():
    viewing = FlattensWithView(nn.Conv2d(3, 4, 3), nn.Linear(16, 3))
    assert [Device().wants_channels_last(model) for model in (conv_net(), Dot(1.0), viewing)] == [True, False, False]
    weight = engine_for(conv_net(), Device()).parameters["0.weight"]
    assert weight.is_contiguous(memory_format=torch.channels_last)
    forced = engine_for(viewing, Device(DeviceOptions(channels_last=True)))
    with pytest.raises(UserError, match=r"device\.channels_last=false"):
        forced.forward(batch(0)[0])


@pytest.mark.parametrize(("asked", "mode"), [(True, None), ("max-autotune", "max-autotune")])
def test_compiling_keeps_shapes_fixed(opened, monkeypatch, asked, mode):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda model, **settings: calls.append(settings) or model)
    engine_for(conv_net(), opened, compile=asked)
    assert calls == [{"dynamic": False, "mode": mode}]
