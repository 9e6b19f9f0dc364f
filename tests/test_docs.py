"""The manual's commands compose and pass the schema, its example runs, and its links lead somewhere."""

import re
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner import cli
from runner.cli import imagenet
from runner.config import auto
from runner.config.load import load_config
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(module):
    lines = (line for page in PAGES for block in fenced(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    found = (re.search(rf"-m {re.escape(module)}( .*|$)", line) for line in lines)
    return sorted({shlex.join(shlex.split(match[1], comments=True)) for match in found if match})


def single_values(argument):
    """The overrides that a swept one stands for."""
    if argument.startswith("-") or "=" not in argument:
        return [argument]
    override = OverridesParser.create().parse_override(argument)
    if override.is_interval_sweep():
        return [f"{override.key_or_group}={override.value().start}"]
    if override.is_sweep_override():
        return [f"{override.key_or_group}={value}" for value in override.sweep_string_iterator()]
    return [argument]


def jobs(command):
    """A command's arguments or, for a sweep, those of its first and last jobs."""
    words = [word for word in shlex.split(command) if word != "-m" and not word.startswith("resume=")]
    choices = [single_values(word) for word in words]
    first, last = ([values[end] for values in choices] for end in (0, -1))
    marks = [pytest.mark.slow] if "-m" in shlex.split(command) else []
    yield pytest.param(first, id=command, marks=marks)
    if last != first:
        yield pytest.param(last, id=f"{command}, last job", marks=marks)


@pytest.mark.parametrize("arguments", [job for command in commands("runner") for job in jobs(command)])
@pytest.mark.slow_after(15)
def test_a_command_composes(arguments, monkeypatch, tmp_path, capsys):
    configs = []

    def check(work, cfg, *_, **__):
        configs.append(load_config(auto.resolve(cfg)[0]))
        return {"status": "completed"}

    monkeypatch.setattr(cli, "run_job", check)
    monkeypatch.chdir(ROOT)
    flag = [] if "--cfg" in arguments else ["--run"]
    if arguments == ["weights=RUN", "dataset.root=DIR"]:
        flag.append("dataset=folder")  # which a real RUN would bring
    assert cli.main([*flag, *arguments, f"hydra.run.dir={tmp_path}"]) == 0, capsys.readouterr().err
    assert configs or capsys.readouterr().out


@pytest.mark.parametrize("command", commands("runner.imagenet"))
def test_an_imagenet_command_translates(command, monkeypatch):
    parsed = []
    monkeypatch.setattr(imagenet, "_run", lambda flags, settings: parsed.append(flags) or 0)
    assert imagenet.main(shlex.split(command)) == 0
    assert parsed[0].data == "DIR"


def write_files_of(name, tmp_path):
    page = ROOT / "docs" / name
    for source in (*fenced(page, "python"), *fenced(page, "yaml")):
        if named := re.match(r"# (mine/\S+)", source):
            (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / named[1]).write_text(source)


def test_the_strategy_on_the_extending_page_halves_its_layer(run_cli, tmp_path):
    write_files_of("extending.md", tmp_path)
    trial = ("epochs=2", "limit_train_batches=2", "limit_val_batches=1")
    run = run_cli("--config-dir", tmp_path / "mine", "model=lenet300", "sparse=halving", *trial)
    assert [stage["params"] for stage in run.summary["stages"]] == [266_610, 266_610 - 150 * (784 + 1 + 100)]


@pytest.mark.slow
def test_the_custom_model_on_the_growth_page_grows(run_cli, tmp_path):
    write_files_of("growth.md", tmp_path)
    trial = ("sparse.epochs_each_stage=[1,1]", "epochs=2", "limit_train_batches=2", "limit_val_batches=1")
    run = run_cli("--config-dir", tmp_path / "mine", "model=net", "sparse=width", *trial)
    assert [stage["params"] for stage in run.summary["stages"]] == [320 + 9_248 + 330, 640 + 36_928 + 650]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
