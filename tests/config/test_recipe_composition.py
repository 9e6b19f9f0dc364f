"""A recipe's values reach only the options that they suit, and the command line wins."""

import pytest
import yaml

from runner.cli import main

RECIPE = """\
defaults:
  - override /sparse: width
epochs: 40
optimizer:
  lr: 0.5
  momentum: 0.8
  decay_norms: false
scheduler:
  warmup_epochs: 2
  final_factor: 0.1
sparse:
  epochs_each_stage: [10, 20, -1]
"""


@pytest.fixture
def compose(tmp_path, capsys):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "mine.yaml").write_text(RECIPE)

    def composed(*overrides):
        assert main(["--config-dir", str(tmp_path), "--cfg", "job", *overrides]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return composed


def test_command_line_wins(compose):
    config = compose("recipe=mine", "optimizer.lr=0.2", "epochs=50")
    assert (config["optimizer"]["lr"], config["optimizer"]["momentum"], config["epochs"]) == (0.2, 0.8, 50)


def test_unrelated_options_get_their_own_defaults(compose):
    config = compose("recipe=mine", "optimizer=adam", "sparse=none", "scheduler=step")
    assert config["sparse"] == {"kind": "none"}
    assert config["optimizer"] == compose("optimizer=adam")["optimizer"] | {"decay_norms": False}
    assert config["scheduler"] == compose("scheduler=step")["scheduler"] | {"warmup_epochs": 2}


def test_related_options_keep_the_values(compose):
    config = compose("recipe=mine", "optimizer=npu_fused_sgd", "sparse=depth")
    assert (config["optimizer"]["kind"], config["optimizer"]["lr"]) == ("npu_fused_sgd", 0.5)
    assert (config["sparse"]["kind"], config["sparse"]["epochs_each_stage"]) == ("depth", [10, 20, -1])


def test_recipe_builds_on_another(compose, tmp_path):
    (tmp_path / "recipes" / "more.yaml").write_text("defaults: [mine, {override /sparse: prune}]\nseed: 3\n")
    config = compose("recipe=more")
    assert (config["seed"], config["epochs"], config["optimizer"]["lr"]) == (3, 40, 0.5)
    assert config["sparse"] == compose("sparse=prune")["sparse"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_saved_on_windows_reads_the_same(compose, tmp_path, encoding):
    (tmp_path / "recipes" / "windows.yaml").write_bytes(RECIPE.replace("\n", "\r\n").encode(encoding))
    assert compose("recipe=windows") == compose("recipe=mine")


@pytest.mark.parametrize(("text", "expected"), [("epochs: [1", "line 1"), ("epoch: 3", "Did you mean epochs?")])
def test_faulty_recipe_is_named(run_cli, tmp_path, text, expected):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "bad.yaml").write_text(text)
    run = run_cli("--config-dir", tmp_path, "recipe=bad")
    assert run.code == 1
    assert expected in run.output
