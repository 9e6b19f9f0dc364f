"""Whether a command with no settings does as well as a tuned one."""

import math
from collections.abc import Iterator

from benchmarks.harness import Bench, Result, save_table
from benchmarks.tasks import Task
from runner.config.overrides import quote_literal

_GREY = ("dataset.channels=1", "dataset.mean=0.2860", "dataset.std=0.3530", "dataset.augment.flip=false")
_ANIMALS = ("bird", "cat", "deer", "dog", "horse")
FINE_TUNING = [
    Task("steel defects", "neu", 10, 64, "resnet18.a1_in1k", 0.00099),
    Task("five animals", "cifar10", 60, 64, "deit_tiny_patch16_224.fb_in1k", 0.0002, _ANIMALS),
    Task("Imagenette", "imagenette", 30, 96, "convnext_atto.d2_in1k", 0.00018),
    Task("cats and dogs", "cifar10", 1000, 64, "mobilenetv3_small_100.lamb_in1k", 0.00041, ("cat", "dog")),
    Task("digits", "mnist", 100, 28, rate=0.00087, settings=(*_GREY, "dataset.augment.crop=none", "model=lenet300")),
    Task("clothes", "fashion_mnist", 20, 64, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 0.0003),
]
CUTS = [
    Task("steel defects 300", "neu", 50, 64, "resnet18.a1_in1k"),
    Task("five animals 300", "cifar10", 60, 64, "resnet18.a1_in1k", classes=_ANIMALS),
]
SCRATCH = [
    Task("CIFAR-10", "cifar10", 1000, 32, settings=("dataset.augment.crop=padded", "model.width=32")),
    Task("Imagenette 3000", "imagenette", 300, 48, settings=("model=resnet18", "epochs=2")),
]
STRATEGIES = [
    *(f"sparse={kind}" for kind in ("none", "width", "depth", "resolution", "compound", "channels", "prune", "rigl")),
    *("sparse=lottery sparse.rounds=1", "model=lenet300"),
    *(f"model=mlp_bn amp={level}" for level in ("O0", "O1", "O2", "O3")),
]
_WITHOUT_MUON = 1.5  # times the epochs, for optimizers whose step is cheaper on a CPU
_HEADER = ["task", "run", "top1", "epochs", "train_seconds", "tflop"]

Rows = Iterator[list[str]]


def finetune(bench: Bench) -> None:
    """The fine-tuning preset beside a grid of 12 runs, the plain settings and fastai."""
    save_table(bench, "finetune", _HEADER, [row for task in FINE_TUNING for row in finetune_rows(bench, task)])


def recovery(bench: Bench) -> None:
    """A model fine-tuned on 300 photos, cut to half its FLOPs with and without the preset."""
    save_table(bench, "recovery", _HEADER, [row for task in CUTS for row in recovery_rows(bench, task)])


def scratch(bench: Bench) -> None:
    """The preset for training from scratch beside a grid of 12 runs and the plain settings."""
    save_table(bench, "scratch", _HEADER, [row for task in SCRATCH for row in scratch_rows(bench, task)])


def strategies(bench: Bench) -> None:
    """That preset against the plain settings on the bundled images, under each strategy and amp level."""
    save_table(bench, "strategies", _HEADER, [row for case in STRATEGIES for row in strategy_rows(bench, case)])


def finetune_rows(bench: Bench, task: Task) -> Rows:
    command = *task.data(bench), *_start(bench, task)
    default = task.run(bench, *command)
    yield _row(task.name, "no settings", default)
    lr, epochs = task.rate, default["hparams"]["epochs"]
    longer = f"epochs={math.ceil(_WITHOUT_MUON * epochs)}"
    plain = f"preset=none {longer} batch_size=16 dataset.augment.min_area=0.5"
    head = "fc3" if not task.model else {"res": "fc", "mob": "classifier"}.get(task.model[:3], "head")
    grid = [
        *(f"optimizer.lr={lr * factor:.2g}" for factor in (0.3, 3, 10)),
        f"optimizer.lr={lr * 2:.2g} freeze_norm_stats=false",
        f"optimizer.lr={lr * 1.5:.2g} batch_size={2 * default['hparams']['batch_size']}",
        "dataset.augment.min_area=0.25 label_smoothing=0",
        *(f"optimizer=adamw optimizer.lr={lr * factor:.2g} {longer}" for factor in (0.1, 0.3, 1)),
        f'optimizer=adamw freeze=["*","!{head}"] {longer}',
        f"{plain} optimizer=adamw optimizer.lr={lr:.2g} optimizer.param_groups=[{{match:{head},lr_scale:10}}]",
        f"{plain} optimizer.lr=0.003",
    ]
    for settings in grid:
        yield _row(task.name, settings, task.run(bench, *command, "preset=finetune", *settings.split()))
    yield _row(task.name, "preset=none", task.run(bench, *command, "preset=none"))
    if task.model:
        flags = f"--pixels={task.pixels}", f"--seconds={default['train_seconds']:.0f}"
        theirs = bench.script("fastai_fine_tune", str(task.folder(bench)), task.model, *flags, seed=0)
        yield _row(task.name, "fastai", theirs)


def recovery_rows(bench: Bench, task: Task) -> Rows:
    yield _row(task.name, "uncut", task.run(bench, *task.data(bench), *_start(bench, task), keep="uncut"))
    uncut = quote_literal(str(task.folder(bench) / "uncut"))
    cut = f"weights={uncut}", "sparse=channels"
    default = task.run(bench, *cut)
    yield _row(task.name, "no settings", default)
    shorter = f"epochs={round(default['hparams']['epochs'] * 3 / 4)}"  # the teacher's pass adds a third to a step
    taught = task.run(bench, *cut, shorter, "task=distillation", f"task.teacher={uncut}")
    yield _row(task.name, "with the teacher", taught)
    yield _row(task.name, "preset=none", task.run(bench, *cut, "preset=none"))


def scratch_rows(bench: Bench, task: Task) -> Rows:
    is_padded = "dataset.augment.crop=padded" in task.settings
    # A folder's padding is not left to the preset, as that of dataset=cifar10 is.
    command = *task.data(bench), *["dataset.augment.padding=auto"] * is_padded
    default = task.run(bench, *command)
    yield _row(task.name, "no settings", default)
    lr, batch_size, epochs = (default["hparams"][key] for key in ("lr", "batch_size", "epochs"))
    longer = f"epochs={math.ceil(4 / 3 * epochs)}"
    crops = ("padding=0", "padding=4") if is_padded else ("min_area=0.8", "min_area=0.25")
    grid = [
        *(f"optimizer.lr={lr * factor:.2g}" for factor in (0.5, 2)),
        *(f"batch_size={round(batch_size * factor)}" for factor in (0.5, 2)),
        *(f"dataset.augment.{crop}" for crop in crops),
        *("optimizer.momentum=0.6", "scheduler=linear scheduler.warmup_epochs=0.2", "label_smoothing=0.25"),
        *(f"optimizer=adamw optimizer.lr={rate} {longer}" for rate in (0.001, 0.004)),
        f"optimizer=sgd optimizer.lr=0.05 optimizer.nesterov=true {longer}",
    ]
    for settings in grid:
        yield _row(task.name, settings, task.run(bench, *command, "preset=scratch", *settings.split()))
    yield _row(task.name, "preset=none", task.run(bench, *command, "preset=none"))


def strategy_rows(bench: Bench, case: str) -> Rows:
    model = [] if "model=" in case else ["model.width=32"]
    for name, preset in (("no settings", "auto"), ("preset=none", "none")):
        result = bench.runner(*case.split(), *model, f"preset={preset}", seed=0)
        yield _row(case, name, result | {"unseen_acc1": result["val_acc1"]})


def _start(bench: Bench, task: Task) -> tuple[str, ...]:
    """No network without norms has published weights of a small size, so that one learns the bundled images first."""
    if task.model:
        return "model=timm", f"model.name={task.model}", "model.pretrained=true"
    bench.runner("model=lenet300", seed=0, keep=task.folder(bench) / "start")
    return (f"weights={quote_literal(str(task.folder(bench) / 'start'))}",)


def _row(task: str, run: str, result: Result) -> list[str]:
    flops = f"{result['train_flops'] / 1e12:.2f}" if "train_flops" in result else ""
    seconds = f"{result['train_seconds']:.0f}"
    return [task, run, f"{result['unseen_acc1']:.1f}", str(len(result["epochs"])), seconds, flops]
