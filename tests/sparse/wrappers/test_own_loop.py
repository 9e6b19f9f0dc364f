import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from runner.sparse import growth_state, restore_growth, sparse_model_depth, sparse_model_width
from tests.sparse.growth.nets import count
from tests.sparse.marks import slow
from tests.support import MODELS, assert_same_tensors

both = pytest.mark.parametrize("wrap", [sparse_model_width, sparse_model_depth])


def build(optimizer=torch.optim.SGD, **settings):
    torch.manual_seed(0)
    model = MODELS["convnet"](width=16)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 1e-4},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "lr": 0.02},
    ]
    return model, optimizer(groups, **(settings or {"lr": 0.1, "momentum": 0.9}))


def loss_of(model, step):
    generator = torch.Generator().manual_seed(step)
    images, labels = torch.randn(8, 1, 8, 8, generator=generator), torch.randint(10, (8,), generator=generator)
    return nn.functional.cross_entropy(model(images), labels)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)  # the last step's loss is still alive here
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("wrap", "counts"), [(sparse_model_width, (1_256, 4_560, 17_312)), (sparse_model_depth, (4_640, 8_864, 17_312))]
)
def test_only_training_forwards_are_steps(wrap, counts):
    model = MODELS["toy"]()
    assert (
        wrap(model, torch.optim.SGD(model.parameters(), lr=0.1), steps_per_epoch=2, epochs_each_stage=[1, 2, 1])
        is model
    )
    images, seen = torch.randn(2, 3, 4, 4), []
    for _ in range(10):
        model.eval()(images)
        seen.append(count(model))
        model.train()(images)
    assert seen == [17_312, *[counts[0]] * 2, *[counts[1]] * 4, *[counts[2]] * 3]
    MODELS["toy"]().load_state_dict(model.state_dict(), strict=True)


@both
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "fused": True}),
        (torch.optim.AdamW, {"lr": 0.1}),
        (torch.optim.Adafactor, {"lr": 0.1}),
    ],
)
def test_groups_and_scheduler_run_on_and_every_tensor_trains(wrap, optimizer, settings):
    model, optimizer = build(optimizer, **settings)
    groups = list(optimizer.param_groups)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    wrap(model.to(memory_format=torch.channels_last), optimizer, 2, [1, 1, -1])
    for step in range(5):
        train(model, optimizer, [step])
        scheduler.step()
    assert all(now is before for now, before in zip(optimizer.param_groups, groups, strict=True))
    assert [group["lr"] for group in groups] == pytest.approx([0.059049, 0.0118098])
    assert [{weight.ndim > 1 for weight in group["params"]} for group in groups] == [{True}, {False}]
    assert set(optimizer.state) == set(model.parameters())
    assert model.blocks[3].conv1.weight.is_contiguous(memory_format=torch.channels_last)
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, [5])
    assert not any(torch.equal(weight, before[name]) for name, weight in model.named_parameters())


def test_momentum_and_gradients_in_flight_survive():
    model, optimizer = build()
    sparse_model_width(model, optimizer, 3, [1, -1])
    train(model, optimizer, [0])
    optimizer.zero_grad()
    momentum = optimizer.state[model.head.weight]["momentum_buffer"].clone()
    loss_of(model, 1).backward()
    pending = loss_of(model, 2)
    expected = model.head.weight.grad + torch.autograd.grad(pending, model.head.weight, retain_graph=True)[0]
    loss_of(model, 3)
    pending.backward()
    assert torch.allclose(model.head.weight.grad, nn.functional.pad(expected, (0, 8)))
    assert torch.equal(optimizer.state[model.head.weight]["momentum_buffer"], nn.functional.pad(momentum, (0, 8)))


@both
def test_autocast_and_grad_scaler(wrap):
    model, optimizer = build()
    wrap(model, optimizer, 5, [1, 1, -1])
    scaler, losses, sizes = torch.amp.GradScaler("cpu", init_scale=256), [], []
    for _ in range(25):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, 0)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        sizes.append(count(model))
    assert losses[-1] < losses[0] / 4
    assert sizes[4] < sizes[5] == sizes[9] < sizes[10]
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@both
@pytest.mark.parametrize("keeps_metadata", [True, False])
@pytest.mark.parametrize("stop", [3, *slow(1, 2, 5)])
@pytest.mark.slow_after(2)
def test_saving_and_restoring_mid_schedule_changes_nothing(wrap, stop, keeps_metadata):
    model, optimizer = build()
    wrap(model, optimizer, 2, [1, 1, -1])
    train(model, optimizer, range(stop))
    weights = model.state_dict() if keeps_metadata else dict(model.state_dict())
    torch.save([weights, optimizer.state_dict(), growth_state(model)], file := io.BytesIO())
    train(model, optimizer, range(stop, 7))

    resumed, its_optimizer = build()
    wrap(resumed, its_optimizer, 2, [1, 1, -1])
    weights, optimizer_state, growth = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    if not keeps_metadata:
        restore_growth(resumed, growth)
    resumed.load_state_dict(weights)
    its_optimizer.load_state_dict(optimizer_state)
    train(resumed, its_optimizer, range(stop, 7))
    assert_same_tensors(resumed.state_dict(), model.state_dict())


@both
def test_a_deep_copy_follows_the_originals_state_dict(wrap):
    model, optimizer = build()
    wrap(model, optimizer, 1, [1, 1, -1])
    train(model, optimizer, [0])
    twin = copy.deepcopy(model).eval()
    train(model, optimizer, [1])
    twin.load_state_dict(model.state_dict())
    assert loss_of(twin, 5) == loss_of(model.eval(), 5)


@both
@pytest.mark.parametrize("compile_first", [True, *slow(False)])
def test_compiled_models_train_as_eager_ones_do(wrap, compile_first):
    torch.compiler.reset()
    results = []
    for prepare in (lambda model: model, lambda model: torch.compile(model, backend="eager")):
        torch.manual_seed(0)
        blocks = [layer for _ in range(2) for layer in (nn.Linear(8, 8), nn.Tanh())]
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), *blocks, nn.Linear(8, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ready = (
            wrap(prepare(model), optimizer, 2, [1, -1])
            if compile_first
            else prepare(wrap(model, optimizer, 2, [1, -1]))
        )
        train(ready, optimizer, range(4))
        results.append(model.state_dict())
    assert_same_tensors(*results)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"model": "resnet"}, TypeError),
        ({"optimizer": None}, TypeError),
        ({"steps_per_epoch": 2.0}, TypeError),
        ({"epochs_each_stage": 3}, TypeError),
        ({"epochs_each_stage": [1.5, -1]}, TypeError),
        ({"steps_per_epoch": 0}, ValueError),
        ({"epochs_each_stage": [3]}, ValueError),
        ({"epochs_each_stage": [-1, 2]}, ValueError),
        ({"steps_per_epoch": 2.0, "epochs_each_stage": [1]}, TypeError),
        ({"model": None, "optimizer": None, "steps_per_epoch": 0, "epochs_each_stage": []}, TypeError),
        ({"optimizer": None, "epochs_each_stage": [1], "init": "zeros"}, TypeError),
        ({"steps_per_epoch": 0, "epochs_each_stage": 3}, ValueError),
    ],
)
@both
def test_the_first_wrong_argument_is_named(wrap, change, error):
    model, optimizer = build()
    arguments = {"model": model, "optimizer": optimizer, "steps_per_epoch": 2, "epochs_each_stage": [1, -1]}
    with pytest.raises(error, match=next(iter(change))):
        wrap(**arguments | change)


def test_what_cannot_follow_growth_is_refused():
    model, optimizer = build()
    masters = torch.optim.SGD([weight.detach().clone() for weight in model.parameters()])
    with pytest.raises(ValueError, match="master weights"):
        sparse_model_width(model, masters, 1, [1, -1])
    masters.is_fused_optimizer = True
    with pytest.raises(ValueError, match="flattens"):
        sparse_model_width(model, masters, 1, [1, -1])
    with pytest.raises(ValueError, match="Use DistributedDataParallel"):
        sparse_model_width(nn.DataParallel(model), optimizer, 1, [1, -1])


@pytest.mark.slow
def test_importing_them_loads_neither_hydra_nor_tensorboard():
    code = (
        "import sys; from runner.sparse import sparse_model_width; print({'hydra', 'tensorboard'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@both
def test_another_optimizer_is_refused_until_the_model_is_grown_and_plain_again(wrap):
    model, optimizer = build()
    wrap(model, optimizer, 2, [1, -1])
    with pytest.raises(ValueError, match="not the optimizer"):
        train(model, torch.optim.SGD(model.parameters()), [0])
    train(model, optimizer, [1, 2])
    train(model, torch.optim.SGD(model.parameters()), [3])
    images = torch.randn(2, 1, 8, 8)
    assert torch.equal(torch.export.export(model.eval(), (images,)).module()(images), model(images))


def sizes_over(model, optimizer, steps, passes=1):
    sizes = []
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            loss_of(model, step).backward()
        optimizer.step()
        sizes.append((model.head.in_features, sum(hasattr(block, "conv1") for block in model.blocks)))
    return sizes


def test_keywords_set_the_stages_and_what_a_step_is():
    model, optimizer = build()
    sparse_model_width(model, optimizer, 2, [1, 1, -1], widths=[0.5, 0.75, 1], depths=[0.25, 1, 1], count="optimizer")
    assert sizes_over(model, optimizer, 5, passes=3) == [(8, 1)] * 2 + [(12, 4)] * 2 + [(16, 4)]
    assert repr(model) == repr(build()[0])


def test_width_and_depth_together_resume():
    def start():
        model, optimizer = build()
        return sparse_model_depth(model, optimizer, 1, [1, 1, -1], widths=[0.25, 0.5, 1]), optimizer

    (model, optimizer), (resumed, its_optimizer) = start(), start()
    train(model, optimizer, range(2))
    resumed.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, range(2, 4))
    train(resumed, its_optimizer, range(2, 4))
    assert_same_tensors(resumed.state_dict(), model.state_dict())


def test_rewarming_scales_the_new_weights_updates_alone():
    updates = []
    for options in ({}, {"rewarm": 3}):
        model, optimizer = build()
        train(sparse_model_width(model, optimizer, 4, [1, -1], init="pairs", **options), optimizer, range(4))
        optimizer.zero_grad()
        loss_of(model, 4).backward()
        before = model.head.weight.detach().clone()
        optimizer.step()
        updates.append(model.head.weight.detach() - before)
    assert updates[0][:, 8:].abs().min() > 0
    # The first of four steps is the top of the rise.
    torch.testing.assert_close(updates[1], updates[0] * torch.tensor([1] * 8 + [3] * 8))


def test_rescaling_reaches_a_layer_that_keeps_its_shape():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10), nn.BatchNorm1d(10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(sparse_model_width(model, optimizer, 2, [1, -1], rescale=True), optimizer, range(2))
    before = loss_of(model.eval(), 9)
    model.training = True  # a step that leaves BatchNorm's statistics alone
    assert loss_of(model, 9).item() == pytest.approx(before.item(), abs=1e-5) and model[1].out_features == 8


def test_blocks_come_back_in_the_dtype_that_the_model_has_by_then():
    model, optimizer = build()
    images = torch.randn(2, 1, 8, 8)
    sparse_model_depth(model, optimizer, 1, [1, -1])(images)
    model.double()(images.double())
    assert {weight.dtype for weight in model.parameters()} == {torch.float64}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widht": [0.5, 1]}, "no option widht.*widths"),
        ({"widths": [0.5, 0.75]}, "must end at 1"),
        ({"widths": [0.25, 0.5, 1]}, "one entry a stage"),
        ({"init": "zeros"}, "init"),
        ({"count": "backward"}, "count"),
    ],
)
def test_wrong_keywords_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_model_width(*build(), 2, [1, -1], **options)


def with_a_deep_stem():
    model = MODELS["convnet"](width=8, blocks=2)
    layers = [(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for inputs in (1, 8, 8)]
    model.stem = nn.Sequential(*sum(layers, ()))
    return model, torch.optim.SGD(model.parameters())


def test_a_state_that_names_no_rules_goes_on_with_its_stem_as_blocks():
    saved = {"kind": "depth", "stages": 3, "stage": 0, "steps": 1}
    absent = dict.fromkeys([*(f"stem.{place}" for place in range(3, 9)), "blocks.1"], "input")
    model, optimizer = with_a_deep_stem()
    restore_growth(sparse_model_depth(model, optimizer, 1, [1, 1, -1]), saved | {"architecture": {"absent": absent}})
    train(model, optimizer, [1])
    assert count(model.stem) == 80 + 584 + 2 * 16


def test_equal_stages_are_announced_and_a_deep_stem_stays_whole(caplog):
    model, optimizer = with_a_deep_stem()
    assert sizes_over(sparse_model_depth(model, optimizer, 1, [1, 1, -1]), optimizer, 2) == [(8, 1)] * 2
    assert count(model.stem) == 80 + 2 * 584 + 3 * 16
    assert "Stages 0 and 1 come out the same size" in caplog.text


@both
def test_a_stage_without_its_metadata_never_loads_as_the_whole_model(wrap):
    model, optimizer = build()
    train(wrap(model, optimizer, 2, [1, -1]), optimizer, [0])
    bare = dict(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        build()[0].load_state_dict(bare, strict=False)
    with pytest.raises(ValueError, match="restore_growth"):
        wrap(*build(), 2, [1, -1]).load_state_dict(bare, strict=False)


def test_a_trained_model_is_shrunk_only_where_that_loses_nothing_or_on_request():
    def first_stage(freezes=False, **options):
        model, optimizer = build()
        model.stem[1].num_batches_tracked += 5000
        model.stem[:2].requires_grad_(not freezes)
        return sizes_over(sparse_model_width(model, optimizer, 1, [1, -1], **options), optimizer, 1)

    with pytest.raises(ValueError, match=r"stem.1 holds the statistics.*shrink_trained=True"):
        first_stage()
    assert first_stage(shrink_trained=True) == first_stage(freezes=True) == [(8, 4)]


class Perceptron(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))


def test_targets_that_happen_to_be_zeros_reach_the_model_as_they_are():
    class WithLoss(Perceptron):
        def forward(self, images, targets):
            return nn.functional.binary_cross_entropy(super().forward(images).sigmoid(), targets)

    model, batch = WithLoss(), (torch.randn(4, 64), torch.zeros(4, 10))
    sparse_model_width(model, torch.optim.SGD(model.parameters()), 1, [1, -1])
    torch.testing.assert_close(model(*batch), model(*batch))
    assert model[1].out_features == 16


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_model_whose_code_needs_half_precision_grows(autocasts):
    class Casting(Perceptron):
        def forward(self, images):
            return super().forward(images.bfloat16()).float()

    model, widths = Casting().to(torch.float32 if autocasts else torch.bfloat16), []
    sparse_model_width(model, optimizer := torch.optim.SGD(model.parameters()), 1, [1, 1, -1])
    for step in range(3):
        with torch.autocast("cpu", enabled=autocasts):
            train(model, optimizer, [step])
        widths.append(len(model[1].weight))
    assert widths == [4, 8, 16]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_skipped_for_overflow_does_not_count(fused):
    model, scaler = Perceptron(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    sparse_model_width(model, optimizer, 5, [1, -1], count="optimizer")
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(model, 0)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert growth_state(model)["steps"] == 2


def test_a_state_dict_that_holds_its_place_in_a_key_can_be_averaged():
    model = Perceptron()
    model.save_pretrained = None
    sparse_model_width(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), 20, [1, -1])
    train(model, optimizer, range(9))
    ninth = copy.deepcopy(model.state_dict())
    train(model, optimizer, [9])
    middle = (ninth["1.weight"] + model[1].weight) / 2
    model.load_state_dict({name: ninth[name] / 2 + tensor / 2 for name, tensor in model.state_dict().items()})
    torch.testing.assert_close(model[1].weight, middle)
    assert "_growth" in ninth and growth_state(model)["steps"] == 10


def test_a_tied_weight_may_come_under_its_second_name_alone():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model[2].weight = model[1].weight
    ones = {name: torch.ones_like(tensor) for name, tensor in model.state_dict().items() if name != "1.weight"}
    sparse_model_width(model, torch.optim.SGD(model.parameters()), 1, [1, -1]).load_state_dict(ones, strict=False)
    assert model[1].weight.sum() == 64
