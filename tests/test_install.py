"""The wheel, installed into a scratch folder and used from outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

_COMPOSE_ALL = """
import contextlib, io, json, runner
from runner.cli import main
from runner.config.catalog import option_files

composed = {}
for name in option_files("recipe"):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        composed[name] = main([f"recipe={name}", "--cfg", "job"]) == 0 and "epochs:" in text.getvalue()
print(json.dumps({"package": runner.__file__, "recipes": composed}))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    from hatchling.builders.wheel import WheelBuilder

    scratch = tmp_path_factory.mktemp("install")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(scratch), versions=["standard"])
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", str(scratch / "site")]
    subprocess.run([sys.executable, "-m", "pip", *install, wheel], check=True, capture_output=True)
    return scratch / "site"


@pytest.fixture
def run(site, tmp_path):
    """PYTHONPATH comes before the editable install of the checkout, which supplies only the dependencies."""

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site), "MPLCONFIGDIR": str(tmp_path / "matplotlib")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("source", "installed"), [("conf", "conf"), ("recipes", "recipes"), ("runner/data/sample", "data/sample")]
)
def test_the_wheel_holds_every_config_recipe_and_sample_file(site, source, installed):
    assert files_under(site / "runner" / installed) == files_under(ROOT / source) != {}


def test_the_wheel_holds_every_module_and_claims_no_other_name(site):
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"runner", "bin"}
    modules = {path.relative_to(ROOT) for path in (ROOT / "runner").rglob("*.py")}
    assert {path.relative_to(site) for path in site.rglob("*.py")} == modules


@pytest.mark.slow
def test_every_recipe_composes_from_the_installed_package(site, run):
    found = json.loads(run(sys.executable, "-c", _COMPOSE_ALL).splitlines()[-1])
    assert Path(found["package"]).is_relative_to(site)
    assert found["recipes"] == {path.stem: True for path in (ROOT / "recipes").glob("*.yaml")}


def test_the_console_script_reads_the_installed_configs(site, run):
    script = str(site / "bin" / "runner")
    assert "lottery_lenet" in run(script, "--help")
    sources = run(script, "recipe=lottery_lenet", "--info", "searchpath")
    assert str(site / "runner" / "conf") in sources and str(ROOT / "conf") not in sources


@pytest.mark.slow
def test_a_first_run_trains_on_the_sample_and_prints_no_library_notes(run, tmp_path):
    output = run(sys.executable, "-m", "runner", "model=lenet300", "epochs=1", "device=cpu")
    [folder] = tmp_path.glob("outputs/*")
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["val_samples"] == 2000 and summary["val_acc1"] > 60
    assert (folder / "curves.png").exists()
    assert "HYDRA" not in output and "font" not in output
