"""A recipe and an option's YAML, as people and their editors save them."""

import pytest
import yaml

TEXT = "# Les pièces défectueuses, à la loupe\nkind: folder\nroot: données/pièces\n"
RECIPE = "# Наши детали, под лупой\ndataset: folder\ndataset.root: данные/детали\n"


def composed(run_cli, tmp_path, file, content):
    (path := tmp_path / "mine" / file).parent.mkdir(parents=True)
    path.write_bytes(content)
    return run_cli("--cfg", "job", "--config-dir", tmp_path / "mine", f"{path.parent.name.rstrip('s')}=own"), path


@pytest.mark.parametrize(
    ("name", "encoding"), [("own.yaml", "utf-8-sig"), ("own.yml", "utf-16"), ("own.YAML", "utf-8")]
)
def test_a_recipe_is_read_as_windows_saves_it(run_cli, tmp_path, name, encoding):
    run, _ = composed(run_cli, tmp_path, f"recipes/{name}", RECIPE.replace("\n", "\r\n").encode(encoding))
    assert yaml.safe_load(run.output)["dataset"]["root"] == "данные/детали"


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("dataset/own.yaml", b"", "is empty"),
        ("dataset/own.yml", TEXT.encode(), "to own.yaml"),
        ("dataset/own.yaml", TEXT.encode("cp1252"), "text in UTF-8"),
        ("dataset/own.yaml", TEXT.replace("kind: ", "kind:\xa0").encode(), "no-break space"),
        ("dataset/own.yaml", TEXT.replace("root", "\troot").encode(), "line 3"),
        ("recipe/own.yaml", f"# @package _global_\n{RECIPE}".encode("utf-16"), "text in UTF-8"),
        ("recipes/own.yaml", b"12", "own.yaml"),
        ("recipes/own.yaml", RECIPE.encode("cp1251"), "text in UTF-8"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_path_and_the_cause(run_cli, tmp_path, file, content, words):
    run, path = composed(run_cli, tmp_path, file, content)
    assert run.code == 1 and str(path) in run.output and words in run.output, run.output
