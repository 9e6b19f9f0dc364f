"""One table for each config group, from an option's `kind` to its settings and its builder.

Both are given by name, and imported only for the option that a run chooses. The built-in settings lie in modules
that load no torch, so that a wrong one is refused at once. A builder gets the arguments that it names, of: `options`
(its settings), each setting by itself, and what runner/run/build.py offers for its group.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NoOptions:
    kind: str


@dataclass(frozen=True)
class Group:
    options: dict[str, tuple[str, str]]
    stand_in: str  # the option whose settings the runner reads beside a user's `_target_`
    kept: tuple[str, ...] | None = ()  # those settings; the other keys are the class's. None: all that it has

    def settings(self, kind: str) -> Any:
        return pkgutil.resolve_name(self.options[kind][0])

    def builder(self, kind: str) -> Any:
        return pkgutil.resolve_name(self.options[kind][1])


def _alike(kinds: str, settings: str, builder: str) -> dict[str, tuple[str, str]]:
    return dict.fromkeys(kinds.split(), (settings, builder))


_NONE = "runner.config.groups:NoOptions"
_DATA = "runner.data.options:DatasetOptions"
_READ = "runner.data.catalog:read_corpus"
_OPTIMIZER = "runner.optim.optimizers:optimizer_factory"
_CURVE = "runner.optim.schedule:built_in_curve"

MODELS = {
    "convnet": ("runner.models.options:ConvNetOptions", "runner.models.residual:ConvNet"),
    "resnet20": ("runner.models.options:ResNet20Options", "runner.models.residual:CifarResNet"),
    "quicknet": ("runner.models.options:QuickNetOptions", "runner.models.quicknet:QuickNet"),
    "toy": (_NONE, "runner.models.small:Toy"),
    "lenet300": ("runner.models.options:LeNetOptions", "runner.models.small:LeNet300"),
    "mlp_bn": (_NONE, "runner.models.small:BatchNormMlp"),
    "swishnet": (_NONE, "runner.models.small:SwishNet"),
    "torchvision": ("runner.models.options:TorchvisionOptions", "runner.models.zoo:torchvision_model"),
    "timm": ("runner.models.options:TimmOptions", "runner.models.zoo:timm_model"),
}
DATASETS = {
    **_alike("sample mnist fashion_mnist cifar10 cifar100 synthetic custom", _DATA, _READ),
    **_alike("folder imagenet", "runner.data.options:FolderOptions", _READ),
    "huggingface": ("runner.data.options:HuggingFaceOptions", _READ),
}
OPTIMIZERS = {
    **_alike("sgd npu_fused_sgd", "runner.optim.options:SgdOptions", _OPTIMIZER),
    **_alike("adam npu_fused_adam", "runner.optim.options:AdamOptions", _OPTIMIZER),
    "adamw": ("runner.optim.options:AdamWOptions", _OPTIMIZER),
    "muon": ("runner.optim.options:MuonOptions", "runner.optim.muon:muon_factory"),
}
SCHEDULERS = {
    **_alike("cosine linear", "runner.optim.options:DecayOptions", _CURVE),
    "wsd": ("runner.optim.options:PlateauOptions", _CURVE),
    "step": ("runner.optim.options:StepOptions", _CURVE),
    "multistep": ("runner.optim.options:MultiStepOptions", _CURVE),
    "constant": ("runner.optim.options:ConstantOptions", _CURVE),
}
AMP_LEVELS = _alike(
    "auto O0 O1 O2 O3 custom", "runner.hardware.options:AmpOptions", "runner.hardware.precision:choose_precision"
)
DEVICES = _alike(
    "auto cpu cuda npu mps custom", "runner.hardware.options:DeviceOptions", "runner.hardware.devices:open_device"
)
STRATEGIES = {
    "none": (_NONE, "runner.sparse.stages:Strategy"),
    **_alike(
        "width depth compound resolution",
        "runner.sparse.growth.options:GrowthOptions",
        "runner.sparse.growth.strategy:Growth",
    ),
    "prune": ("runner.sparse.pruning.options:PruneOptions", "runner.sparse.pruning.prune:Prune"),
    "channels": ("runner.sparse.channels.options:ChannelsOptions", "runner.sparse.channels.strategy:ChannelPruning"),
    "lottery": ("runner.sparse.pruning.options:LotteryOptions", "runner.sparse.pruning.lottery:Lottery"),
    "rigl": ("runner.sparse.pruning.options:RigLOptions", "runner.sparse.pruning.rigl:RigL"),
}
TASKS = {
    "classification": ("runner.tasks.options:ClassificationOptions", "runner.tasks.classification:Classification"),
    "distillation": ("runner.tasks.options:DistillationOptions", "runner.tasks.distillation:Distillation"),
}
LOGGERS = {
    "none": (_NONE, "runner.reporting.logger:Logger"),
    "wandb": ("runner.reporting.trackers.options:WandbOptions", "runner.reporting.trackers.tracker:build_tracker"),
    "mlflow": ("runner.reporting.trackers.options:MlflowOptions", "runner.reporting.trackers.tracker:build_tracker"),
}

GROUPS = {
    "model": Group(MODELS, "toy"),
    "dataset": Group(DATASETS, "custom", None),
    "optimizer": Group(OPTIMIZERS, "sgd", ("decay_norms", "decay_biases", "decay_tokens", "param_groups")),
    "scheduler": Group(SCHEDULERS, "constant", None),
    "amp": Group(AMP_LEVELS, "custom"),
    "device": Group(DEVICES, "custom"),
    "sparse": Group(STRATEGIES, "none"),
    "task": Group(TASKS, "classification"),
    "logger": Group(LOGGERS, "none"),
}
