"""What other libraries' models, and users' own, do differently from the built-in ones."""

import pytest
import timm
import torch
from torch import nn

import runner
from runner.errors import UserError
from runner.models.published import published_preprocessing
from runner.models.zoo import timm_model, timm_settings
from runner.optim.muon import orthogonal_names
from runner.weights.fit import head_of, load_weights, with_head_for
from runner.weights.read import WeightsFile
from tests.hardware.runs import ANY_MODEL, completed, interrupted, stopping_at
from tests.modes.photos import quick_first

TWO_HEADS = {
    "deit_tiny_distilled_patch16_224": ({"depth": 1, "img_size": 32}, ["head", "head_dist"]),
    "levit_128s": ({"depth": (1, 1, 1), "img_size": 32}, ["head.linear", "head_dist.linear"]),
    "repvit_m0_9": ({"depth": (1, 1, 1, 1)}, ["head.head.l", "head.head_dist.l"]),
}


@pytest.mark.parametrize("name", TWO_HEADS)
def test_both_heads_follow_their_classes_and_neither_is_hidden_to_muon(name):
    torch.manual_seed(0)
    arguments, heads = TWO_HEADS[name]
    model, images = timm.create_model(name, num_classes=3, **arguments).eval(), torch.randn(2, 3, 32, 32)
    for head in heads:
        nn.init.normal_(model.get_submodule(head).bias)
    before = model(images)
    source, _ = with_head_for(("c", "a", "b"), model, WeightsFile(model.state_dict(), classes=("a", "b", "c")))
    load_weights(model, source.tensors, replace_head=False)
    torch.testing.assert_close(model(images), before[:, [2, 0, 1]])
    assert not [key for key in orthogonal_names(model) if key.rpartition(".")[0] in heads]
    assert head_of(nn.Sequential(model)) == [f"0.{head}.{key}" for head in heads for key in ("weight", "bias")]
    assert head_of(nn.Sequential(model, nn.Linear(3, 2))) == ["1.weight", "1.bias"]


def test_every_name_that_timm_has_changed_finds_its_weights():
    known = {*timm.list_models(), *timm.list_pretrained()}  # timm's table has a few names that lead nowhere
    renamed = {old: new for old, new in timm.models.get_deprecated_models().items() if new in known}
    assert len(renamed) > 150
    for old, new in renamed.items():
        assert timm_settings(old) == timm.models.get_pretrained_cfg(new), old
    assert published_preprocessing("timm", "ssl_resnet18").interpolation == "bilinear"  # today's default is bicubic
    assert published_preprocessing("timm", "ssl_resnet18.a1_in1k").interpolation == "bicubic"
    assert timm_model("mobilenetv3_large_100_miil", num_classes=2).pretrained_cfg["tag"] == "miil_in21k_ft_in1k"


def undecayed(run):
    groups = run.checkpoint()["optimizer"]["param_groups"]
    return {name for group in groups if not group["weight_decay"] for name in group["params"]}


@pytest.mark.slow
def test_what_timm_exempts_does_not_decay_but_in_a_run_that_began_so(run_cli):
    command = (*ANY_MODEL, "model=timm", "model.name=test_vit", "dataset.image_size=16", "optimizer=adamw", "steps=2")
    with stopping_at(1):
        run = interrupted(run_cli(*command), 1)
    assert undecayed(run) == {"cls_token", "pos_embed"}
    stored = run.checkpoint() | {"format_version": 2}
    del stored["config"]["optimizer"]["decay_tokens"]
    torch.save(stored, run.folder / "checkpoint.pth.tar")
    assert undecayed(completed(run_cli(f"resume={run.folder}"))) == set()


@pytest.mark.slow
def test_mnasnet_resumes_and_loads(run_cli):
    with stopping_at(1):
        run = interrupted(run_cli(*ANY_MODEL, "model=torchvision", "model.name=mnasnet0_5", "steps=2"), 1)
    stored = completed(run_cli(f"resume={run.folder}")).checkpoint("model_best.pth.tar")["state_dict"]
    torch.testing.assert_close(dict(runner.load_model(run.folder).state_dict()), dict(stored))


def test_a_model_that_reads_its_version_takes_plain_weights():
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    load_weights(model := Versioned(1, 1, bias=False), {"weight": torch.tensor([[3.0]])}, replace_head=False)
    assert model.weight.item() == 3
    with pytest.raises(UserError, match="do not fit"):
        load_weights(model, {"other": torch.ones(1)}, replace_head=False)


SQUEEZING = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(3, num_classes)

    def forward(self, images):
        return super().forward(nn.functional.adaptive_avg_pool2d(images, 1).squeeze()){}
"""


@pytest.mark.parametrize(
    ("name", "ending", "words"), quick_first(("a", "", "gives [10]"), ("b", ".flatten(1)", "fails (Dim"))
)
@pytest.mark.slow
def test_a_bare_squeeze_is_refused_before_a_batch_of_one_and_only_then(run_cli, tmp_path, name, ending, words):
    (tmp_path / "model").mkdir()
    (tmp_path / f"squeezing_{name}.py").write_text(SQUEEZING.format(ending))
    (tmp_path / "model" / "own.yaml").write_text(f"_target_: squeezing_{name}.Net")
    command = ("--config-dir", tmp_path, *ANY_MODEL, "model=own", "dataset.val_samples=18", "epochs=1")
    weights = f"weights={completed(run_cli(*command, 'batch_size=16')).folder}"
    for more in (("batch_size=17",), ("mode=eval", weights, "batch_size=17"), ("mode=export", weights)):
        run = run_cli(*command, *more)
        assert run.code == 1 and f"shape [2, 10] for a batch of 2, but for a batch of 1 it {words}" in run.output
        assert not list(run.folder.glob("*.tar"))
