"""What a command gets for the settings that it leaves out."""

import pytest
import torch
import yaml
from PIL import Image

from runner.training import head
from runner.training.head import ridge_classifier
from tests.support import assert_same_tensors, printed_values

DATA = ("dataset=synthetic", "dataset.image_size=8", "dataset.train_samples=64", "dataset.val_samples=20")
SMALL = (*DATA, "workers=0", "device=cpu", "amp=O0")
SHORT = (*SMALL, "model.width=16", "model.blocks=1", "epochs=2")
PHOTOS = ("dataset=imagenet", "dataset.train_samples=9000", "dataset.image_size=96")
OTHER_CLASSES = ("dataset.num_classes=12", "workers=0", "device=cpu", "amp=O0")


def saved(run):
    assert run.code == 0, run.output
    return yaml.safe_load((run.folder / ".hydra/config.yaml").read_text())


def chosen(run):
    return next(line for line in run.output.splitlines() if line.startswith("Chosen: ")).split()[1:]


@pytest.fixture
def planned(run_cli, monkeypatch):
    """The config of a command, on data that is only described."""
    monkeypatch.setattr("runner.modes.plan.forecast", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
    monkeypatch.setattr("runner.modes.plan._data_at_hand", lambda *_: None)

    def config(*settings):
        run = run_cli("mode=plan", "device=cpu", *settings)
        assert run.summary["status"] == "interrupted", run.output
        config.run = run
        return yaml.safe_load((run.folder / ".hydra/config.yaml").read_text())

    return config


def test_the_chosen_line_pasted_beside_a_rate_keeps_that_rates_optimizer(run_cli):
    first = run_cli(*SHORT, "optimizer.lr=0.05")
    assert saved(run_cli(*SHORT, "optimizer.lr=0.05", *chosen(first))) == saved(first)


def test_the_chosen_line_pasted_back_repeats_the_run_and_the_folder_holds_its_values(run_cli):
    first = run_cli(*SHORT)
    config = saved(first)
    assert (config["preset"], config["optimizer"]["kind"], config["scheduler"]["kind"]) == ("scratch", "muon", "wsd")
    assert first.checkpoint()["config"] == config
    assert first.summary["hparams"]["optimizer"] == "muon"
    assert first.summary["steps"] == 2 * 64 // config["batch_size"]
    again = run_cli(*SHORT, *chosen(first))
    assert chosen(again) == ["preset=scratch"]
    assert saved(again) == config
    assert_same_tensors(first.checkpoint()["state_dict"], again.checkpoint()["state_dict"])


def test_length_batch_and_crops_follow_the_data(planned):
    few, many = planned("dataset=cifar10", "dataset.train_samples=600"), planned("dataset=cifar10")
    assert [(it["epochs"], it["batch_size"], it["dataset"]["augment"]["padding"]) for it in (few, many)] == [
        (50, 32, 4),
        (6, 256, 1),
    ]
    assert planned("dataset=cifar10", "epochs=30")["dataset"]["augment"]["padding"] == 4
    assert planned("dataset=cifar10", "steps=6000")["dataset"]["augment"]["padding"] == 4  # 30.6 epochs


def test_photos_get_a_model_for_photos_and_no_more_memory_than_the_plain_batch_takes(planned):
    config = planned("dataset=imagenet")
    assert (config["model"]["name"], config["model"]["pretrained"], config["batch_size"]) == ("resnet18", False, 64)
    assert planned("dataset=imagenet", "accumulate=4")["batch_size"] == 256
    assert planned("dataset=imagenet", "model.width=8")["model"]["kind"] == "convnet"


@pytest.mark.parametrize(
    ("settings", "kind", "has_stages", "epochs"),
    [
        ("", "resolution", True, 12),
        ("epochs=10", "none", False, 10),
        ("sparse=none", "none", False, 6),
        ("sparse=resolution epochs=10", "resolution", True, 10),
        ("time=1h epochs=10", "resolution", True, 10),
        ("sparse=resolution steps=100", "resolution", True, 6),  # the fewest that time= plans for
        ("time=1h steps=100", "none", False, 6),
        ("time=1h steps=1000", "none", False, 6),  # too few beside four validations of 50,000 images
        ("time=1h steps=2500", "resolution", True, 6),
        ("sparse=resolution epochs=3", "resolution", False, 3),
        ("sparse=resolution sparse.full_share=0.6", "resolution", False, 6),
        ("sparse=resolution preset=none", "resolution", False, 6),
        ("optimizer.lr=0.1", "none", False, 6),
        ("early_stopping.patience=3", "none", False, 6),
        ("dataset.image_size=64", "none", False, 6),
        ("dataset.train_samples=1500", "none", False, 20),
        ("model=torchvision model.name=squeezenet1_1", "none", False, 6),
    ],
)
@pytest.mark.slow_after(3)
def test_photos_start_small_where_the_time_saved_buys_more_epochs(planned, settings, kind, has_stages, epochs):
    config = planned(*PHOTOS, *settings.split())
    assert (config["sparse"]["kind"], config["epochs"]) == (kind, epochs)
    assert config["sparse"].get("batch_sizes") == ([128, 128, 128, 64] if has_stages else None)


def test_a_card_gets_small_images_only_when_asked(planned, monkeypatch):
    monkeypatch.setattr("runner.hardware.base.Device.kind", "cuda")
    assert planned(*PHOTOS)["sparse"]["kind"] == "none"
    assert len(planned(*PHOTOS, "sparse=resolution")["sparse"]["image_sizes"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["optimizer.lr=0.05 time=10m epochs=8", "sparse=resolution optimizer=sgd"])
def test_the_chosen_line_pasted_beside_a_rate_keeps_the_stages(planned, settings):
    first = planned(*PHOTOS, *settings.split())
    assert planned(*PHOTOS, *settings.split(), *chosen(planned.run)) == first


def test_the_small_stages_keep_a_batch_size_that_was_given(planned):
    sparse = planned(*PHOTOS, "batch_size=16")["sparse"]
    assert (sparse["kind"], sparse["batch_sizes"]) == ("resolution", None)


def test_shares_of_the_height_are_rounded_except_for_the_whole(run_cli):
    run = run_cli(*SHORT, "dataset.image_size=100", "epochs=3", "sparse=width", "sparse.image_sizes=[0.5,1,1]")
    assert [row["image_size"] for row in run.metrics] == ["48", "100", "100"]


def test_small_images_run_in_four_stages_and_the_chosen_line_repeats_them(run_cli):
    command = *SHORT, "dataset.image_size=96", "dataset.augment.crop=resized", "epochs=4", "sparse=resolution"
    first = run_cli(*command)
    assert [row["image_size"] for row in first.metrics] == ["32", "48", "64", "96"]
    assert [row["val_acc1_after_change"] for row in first.metrics] == [""] * 4
    assert saved(run_cli(*command, *chosen(first))) == saved(first)


def test_asking_for_published_weights_is_enough_to_get_a_model_that_has_them(run_cli):
    printed = run_cli("--cfg", "job", "dataset=folder", "model.pretrained=true").output
    assert printed_values(printed)["model"] == {"kind": "torchvision", "name": "resnet18", "pretrained": True}


def test_a_small_folder_is_told_of_published_weights(run_cli, tmp_path):
    for number in range(12):
        (tmp_path / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"photos/{number % 2}/{number}.png")
    run = run_cli(
        "dataset=folder", f"dataset.root={tmp_path / 'photos'}", "dataset.image_size=8", "steps=1", "workers=0"
    )
    assert "add model.pretrained=true" in run.output


@pytest.mark.parametrize("setting", ["optimizer.lr=0.1", "optimizer=sgd", "optimizer.param_groups=[{match:head,lr:1}]"])
@pytest.mark.slow_after(1)
def test_a_rate_alone_means_sgd_with_the_batch_and_schedule_that_it_was_found_under(planned, setting):
    config = planned("dataset=cifar10", setting)
    assert (config["optimizer"]["kind"], config["optimizer"]["lr"], config["batch_size"]) == ("sgd", 0.1, 64)
    assert (config["scheduler"]["kind"], config["scheduler"]["warmup_epochs"]) == ("cosine", 0)


def test_beside_a_named_preset_a_setting_changes_only_itself(planned):
    config = planned("dataset=cifar10", "preset=scratch", "optimizer.lr=0.1", "scheduler.warmup_epochs=0")
    optimizer, scheduler = config["optimizer"], config["scheduler"]
    assert (optimizer["kind"], optimizer["lr"], optimizer["momentum"], config["batch_size"]) == ("muon", 0.1, 0.8, 256)
    assert (scheduler["kind"], scheduler["warmup_epochs"]) == ("wsd", 0)


def test_a_schedule_of_the_users_own_is_not_spoilt(planned, tmp_path):
    assert planned("scheduler.per_epoch=true")["scheduler"]["warmup_epochs"] == 0  # or a whole epoch at 1% of the rate
    (tmp_path / "scheduler").mkdir()
    text = "_target_: torch.optim.lr_scheduler.OneCycleLR\nmax_lr: 0.4\ntotal_steps: 6\n"
    (tmp_path / "scheduler/cycle.yaml").write_text(text)
    assert planned("--config-dir", tmp_path, "scheduler=cycle")["optimizer"]["kind"] == "sgd"


def test_a_preset_for_trained_weights_is_refused_without_them(run_cli):
    assert "Add weights=RUN" in run_cli("preset=finetune").output


def test_a_users_yaml_holds_even_where_it_repeats_a_plain_default(planned, tmp_path):
    (tmp_path / "trial").mkdir()
    text = "# @package _global_\nbatch_size: 64\nlabel_smoothing: 0.0\nlog_every: ${epochs}\n"
    (tmp_path / "trial/mine.yaml").write_text(text)
    config = planned("--config-dir", tmp_path, "+trial=mine", "dataset=cifar10", "dataset.train_samples=600")
    assert [config[key] for key in ("batch_size", "label_smoothing", "epochs", "log_every")] == [64, 0, 6, 6]
    assert config["optimizer"]["kind"] == "muon"


@pytest.mark.parametrize("way", ["preset=none", "recipe=mine"])
def test_without_a_preset_the_settings_are_those_of_earlier_releases(planned, tmp_path, way):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text("seed: 1\n")
    config = planned("--config-dir", tmp_path, way, "dataset=imagenet")
    assert [config[group]["kind"] for group in ("model", "optimizer", "scheduler")] == ["convnet", "sgd", "cosine"]
    assert [config[key] for key in ("epochs", "batch_size", "label_smoothing")] == [6, 64, 0]
    assert (config["optimizer"]["lr"], config["dataset"]["augment"]["min_area"]) == (0.1, 0.08)


def test_the_chosen_crops_are_the_ones_that_training_gets(run_cli):
    resized = (*SHORT, "dataset.augment.crop=resized")
    left, given, plain = (run_cli(*resized, f"dataset.augment.min_area={area}") for area in ("auto", 0.5, 0.08))
    assert left.metrics[0]["train_loss"] == given.metrics[0]["train_loss"] != plain.metrics[0]["train_loss"]


@pytest.mark.parametrize(("size", "error", "rate"), [(0.05, 0.1, 0.0002), (0.5, 0.1, 0.002), (0.5, 0.6, 0.006)])
def test_fine_tuning_fits_its_rate_to_the_weights_and_keeps_their_statistics(
    run_cli, tmp_path, monkeypatch, size, error, rate
):
    weights = run_cli(*SHORT).checkpoint()["state_dict"]
    torch.save({name: it.sign() * size if it.ndim > 1 else it for name, it in weights.items()}, tmp_path / "plain.pt")
    monkeypatch.setattr(head, "ridge_classifier", lambda *given: ridge_classifier(*given)._replace(error=error))
    run = run_cli(*SHORT, f"weights={tmp_path / 'plain.pt'}")
    assert saved(run)["optimizer"]["lr"] == pytest.approx(rate)
    after = run.checkpoint()["state_dict"]
    assert torch.equal(after["stem.1.running_var"], weights["stem.1.running_var"])
    assert not torch.equal(after["stem.1.weight"], weights["stem.1.weight"])


def test_a_new_head_is_fitted_before_the_first_step(run_cli, device):
    start = run_cli(*SHORT, "dataset.train_samples=480", "epochs=4").folder
    still = (f"weights={start}", *OTHER_CLASSES, f"device={device}", "steps=1", "optimizer.lr=0", "seed=1")
    fitted, drawn = run_cli(*still, "dataset.num_classes=12"), run_cli(*still, "preset=none")
    assert fitted.code == 0, fitted.output
    assert fitted.summary["before"]["val_acc1"] == fitted.summary["val_acc1"] >= 75
    assert fitted.summary["val_loss"] < drawn.summary["val_loss"]


@pytest.mark.slow
def test_two_ranks_fit_the_same_head_as_one(run_cli):
    still = (f"weights={run_cli(*SHORT).folder}", *OTHER_CLASSES, "steps=1", "optimizer.lr=0")
    one, two = (run_cli(*still, f"devices={ranks}").checkpoint("model_best.pth.tar") for ranks in (1, 2))
    torch.testing.assert_close(one["state_dict"]["head.weight"], two["state_dict"]["head.weight"], rtol=0, atol=1e-2)


@pytest.mark.parametrize(("rows", "has_bias"), [(12, True), (60, True), (60, False)])
def test_the_fitted_heads_loss_is_that_of_fits_that_each_leave_one_row_out(monkeypatch, rows, has_bias):
    monkeypatch.setattr("runner.training.head._PENALTIES", torch.tensor([1.0]))
    monkeypatch.setattr("runner.training.head._SCALES", torch.tensor([3.0]))
    generator = torch.Generator().manual_seed(rows)
    targets = torch.eye(3).double()[torch.arange(rows) % 3]
    features = torch.randn(rows, 20, generator=generator).double() + targets.repeat(1, 7)[:, :20] + 1
    penalty = (features - features.mean(0) * has_bias).square().sum() / min(rows, 20)
    design = torch.cat([features, torch.full((rows, 1), float(has_bias))], 1)
    ridge = torch.diag(torch.tensor([penalty] * 20 + [float(not has_bias)]))

    def solved(kept):
        return 3 * torch.linalg.solve(design[kept].T @ design[kept] + ridge, design[kept].T @ targets[kept])

    left_out = torch.stack([design[row] @ solved(torch.arange(rows) != row) for row in range(rows)])
    weight, bias, loss, error = ridge_classifier(features, targets, has_bias)
    torch.testing.assert_close(torch.cat([weight.T, bias[None]]), solved(slice(None)))
    assert error == (left_out.argmax(1) != targets.argmax(1)).sum().item() / rows
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(left_out, targets, label_smoothing=0.05).item())


def test_a_sweep_with_a_preset_continues_and_gathers_its_seeds(run_cli):
    sweep = run_cli("-m", *SHORT, "seed=0,1")
    assert "0,1" in sweep.output
    again = run_cli(f"resume={sweep.folder}")
    assert (again.code, again.output.count("Already completed")) == (0, 2), again.output


@pytest.mark.parametrize(("cut", "is_frozen"), [("channels", True), ("prune", False)])
def test_a_recovery_is_long_and_keeps_the_statistics_only_where_they_still_fit(run_cli, planned, cut, is_frozen):
    config = planned(f"weights={run_cli(*SHORT).folder}", f"sparse={cut}")
    assert (config["preset"], config["epochs"], config["freeze_norm_stats"]) == ("recovery", 4800 / 64, is_frozen)
