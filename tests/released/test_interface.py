"""The settings, import paths, files and columns that the released manual shows. Their defaults are free to change."""

import pkgutil

import pytest

from tests.released.checks import completed
from tests.released.kit import PROJECT

IMPORTS = {
    "runner": "load_model",
    "runner.cli": "main",
    "runner.errors": "UserError",
    "runner.data.images": "Corpus",
    "runner.hardware.base": "Device",
    "runner.hardware.devices": "Accelerator Card Device",
    "runner.hardware.precision": "Precision",
    "runner.reporting.logger": "Logger",
    "runner.sparse": "sparse_model_width sparse_model_depth growth_state restore_growth",
    "runner.sparse.stages": "ModelState RunFacts Stage StepHook Strategy",
    "runner.sparse.structure.channels": "Channels",
    "runner.tasks.base": "Metric Task",
}
# Beside these, the options that COMMANDS names.
OFFERED = """
    imagenet_resnet50 imagenet_resnet50_v2 imagenet_resnet50_width imagenet_resnet50_depth imagenet_resnet50_fast
    imagenet_resnet50_prune ascend_resnet50 cifar10_resnet18 cifar10_resnet18_fast cifar10_resnet18_fast_sgd
    cifar10_quick lottery_lenet prune_lenet rigl_lenet toy_width toy_depth cifar10_swishnet_O2 mnist_mlp_O3
    resnet18 resnet50 timm sample huggingface mps wandb mlflow
"""
# Composing is slow, so each command tries an option of every group.
COMMANDS = {
    "width": """
        sparse=width sparse.epochs_each_stage=[1,-1] sparse.widths=[0.5,1] sparse.depths=[0.5,1] sparse.init=pairs
        sparse.image_sizes=[16,32] sparse.batch_sizes=[32,16] sparse.lr_scales=[1,0.5] sparse.last_epoch_share=0.5
        sparse.width_multiple=4 sparse.rescale=true sparse.cohort_lr=true sparse.rewarm=2 sparse.rewarm_epochs=1
        sparse.grow_heads=false sparse.keep_head_size=false sparse.keep_stem=false sparse.shrink_trained=true
        model=convnet model.width=8 model.blocks=2
        dataset=synthetic dataset.num_classes=3 dataset.train_samples=9 dataset.val_samples=3 dataset.channels=1
        optimizer=sgd optimizer.lr=0.2 optimizer.momentum=0.8 optimizer.nesterov=true optimizer.weight_decay=0
        optimizer.decay_norms=false optimizer.decay_biases=false
        optimizer.param_groups=[{match:a,lr:1},{match:b,lr_scale:2,weight_decay:0}]
        scheduler=cosine scheduler.final_factor=0.1 scheduler.warmup_epochs=1 scheduler.warmup_start=0.1
        scheduler.per_epoch=true scheduler.follows=epochs
        amp=O2 amp.dtype=float16 amp.keep_batchnorm_fp32=true amp.master_weights=true amp.loss_scale=128
        device=cuda device.index=1 device.threads=1 device.channels_last=false device.deterministic=true
        device.tf32=false device.data_share=0 task=classification task.class_weights=balanced logger=none
        mode=train epochs=4 batch_size=8 accumulate=2 clip_grad_norm=1 label_smoothing=0.1 seed=1 freeze=[stem]
        ema.decay=0.9 ema.every=2 ema.warmup_epochs=1 early_stopping.patience=2 objective=val_f1 checkpoint_every=5
        devices=1 sync_batchnorm=false workers=0 compile=false log_every=5 limit_train_batches=2 limit_val_batches=2
    """,
    "prune": """
        sparse=prune sparse.sparsity=0.5 sparse.schedule=gradual sparse.start_epoch=1 sparse.end_epoch=2
        sparse.updates=5 sparse.scope=layer sparse.exclude=[fc] model=resnet20 model.depth=8 model.width=8
        dataset=folder dataset.root=photos dataset.val_fraction=0.2 dataset.split_by=position dataset.labels_from=auto
        dataset.train_labels=a.csv dataset.val_labels=b.csv dataset.label_column=kind dataset.skip_unreadable=true
        dataset.pixels=seen dataset.white_level=4095 dataset.image_size=[16,64] dataset.train_size=12 dataset.resize=20
        dataset.interpolation=bicubic dataset.mean=0 dataset.std=1 dataset.hold_mb=0 dataset.augment.crop=resized
        dataset.augment.min_area=0.5 dataset.augment.flip=false dataset.augment.trivial_augment=true
        dataset.augment.erasing=0.1 dataset.augment.mixup=0.2 dataset.augment.cutmix=1 dataset.augment.repeats=2
        dataset.augment.ramp_epochs=1 optimizer=muon optimizer.momentum=0.9 optimizer.betas=[0.9,0.95]
        optimizer.eps=1e-6 scheduler=wsd scheduler.decay_share=0.5 scheduler.final_factor=0.1 amp=O1 amp.dtype=bfloat16
        amp.loss_scale=dynamic device=cpu export.formats=[onnx] export.ema=false export.opset=13 export.val_samples=0
        export.calibration_samples=8 export.reduce_range=false
    """,
    "channels": """
        sparse=channels sparse.flops=0.25 sparse.score=magnitude sparse.score_batches=2 sparse.cuts=2
        sparse.start_epoch=1 sparse.end_epoch=2 sparse.width_multiple=8 sparse.exclude=[stem]
        model=quicknet model.width=8 model.blocks=2 dataset=cifar10 dataset.download=false dataset.augment.crop=padded
        dataset.augment.padding=2 optimizer=adamw scheduler=step scheduler.step_size=2 scheduler.gamma=0.5 amp=O3
        device=auto task=distillation task.teacher=dense task.temperature=4 task.weight=0.9
    """,
    "rigl": """
        sparse=rigl sparse.sparsity=0.8 sparse.distribution=erk sparse.layers=[{match:fc1,sparsity:0.9}]
        sparse.exclude=[fc3] sparse.regrow=random sparse.drop_fraction=0.2 sparse.every=10 sparse.until=0.5
        model=lenet300 model.leak=0 dataset=mnist optimizer=adam scheduler=multistep scheduler.milestones=[1,2] amp=O0
    """,
    "lottery": """
        sparse=lottery sparse.rounds=2 sparse.rate=0.5 sparse.output_rate=0.1 sparse.scope=global sparse.exclude=[fc]
        sparse.rewind=weights sparse.rewind_step=1 sparse.reinit_rounds=[1] sparse.random_rounds=[2] steps=10
        model=mlp_bn dataset=fashion_mnist optimizer=npu_fused_sgd scheduler=constant amp=auto device=npu
        device.transfer_to_npu=true
    """,
    "depth": "sparse=depth sparse.init=copy sparse.full_share=0.5 model=toy dataset=cifar100 scheduler=linear",
    "resolution": "sparse=resolution sparse.shrink=crop model=swishnet optimizer=npu_fused_adam device=npu",
    "compound": """
        sparse=compound sparse.init=preserve scheduler.follows=compute model=torchvision model.name=alexnet
        model.pretrained=false dataset=imagenet dataset.root=DIR dataset.pixels=stored dataset.split_by=name
    """,
    "pattern": "sparse=prune sparse.pattern=2:4 sparse.schedule=one_shot",
}

FILES = (
    "checkpoint.pth.tar model_best.pth.tar stage_0.pth.tar metrics.csv summary.json tensorboard classes.csv train.log"
)
COLUMNS = """
    epoch step stage params sparsity lr train_loss val_loss val_acc1 val_acc5 train_seconds images_per_second
    train_flops image_size batch_size loss_scale skipped_steps ema_val_acc1 val_balanced_acc1 val_f1 data_wait_seconds
    val_acc1_before_change val_acc1_after_change
"""
SUMMARY = """
    status val_acc1 val_balanced_acc1 val_f1 val_loss val_samples params sparsity train_seconds data_wait_seconds
    train_flops best_acc1 best_epoch stopped_early stages device amp world_size peak_memory_bytes versions metrics
"""
CHECKPOINT = """
    format_version epoch arch state_dict best_acc1 optimizer scheduler step stage image_size classes config data
    architecture masks ema
"""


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


@pytest.mark.parametrize(("override", "key"), [("batch_size=0", "batch_size"), ("+sparse.colour=red", "colour")])
def test_the_checks_come_before_the_folder(refusal, override, key):
    assert key in refusal(override)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_settings_are_accepted(refusal, name):
    assert refusal(*COMMANDS[name].split()) is None


def test_the_recipes_and_the_other_options_are_offered(run_cli):
    assert set(OFFERED.split()) <= set(run_cli("--help").output.replace(",", " ").split())


@pytest.mark.parametrize("module", IMPORTS)
def test_the_names_import(module):
    for name in IMPORTS[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))


def test_a_users_classes_are_called_as_before_and_the_run_has_the_same_names(run_cli):
    """test_runs.py compares the losses of the stored runs on these classes; this is what losses do not show."""
    own = (
        "model=perceptron dataset=bright_rows optimizer=averaging scheduler=falling device=board sparse=half_then_whole"
    )
    settings = "epochs=4 batch_size=16 dataset.val_fraction=0 ema.decay=0.5 amp=O0 workers=0"
    run = completed(run_cli("--config-dir", PROJECT, *own.split(), *settings.split()))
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

    assert set(FILES.split()) <= {path.name for path in run.folder.iterdir()}
    assert set(COLUMNS.split()) <= set(run.metrics[0])
    assert set(SUMMARY.split()) <= set(run.summary)
    assert set(CHECKPOINT.split()) <= set(checkpoint)
