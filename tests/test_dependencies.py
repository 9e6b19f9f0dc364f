"""What the package imports: declared in pyproject.toml, and present on Windows too."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT

# Where the name to import is not the distribution's.
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml", "hydra": "hydra-core", "google": "protobuf"}

# Python's own optional uses of these, such as subprocess's, are settled first, as they are on Windows.
WITHOUT_POSIX = """
import asyncio, multiprocessing.connection, os, runpy, signal, subprocess, sys

for name in ("fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"):
    sys.modules[name] = None
for module, names in (
    (os, "fork getpgid getuid killpg sched_getaffinity setpgid setsid sysconf"),
    (signal, "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 SIG_BLOCK alarm pthread_sigmask"),
):
    for name in names.split():
        vars(module).pop(name, None)
runpy.run_module("runner", run_name="__main__")
"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


@pytest.fixture(scope="module")
def importers():
    """A file that imports it, for each top-level name."""
    files = (ROOT / "runner").rglob("*.py")
    return {name.partition(".")[0]: str(path.relative_to(ROOT)) for path in files for name in imports(path)}


def test_every_imported_package_is_declared(importers):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for_users = (lines for extra, lines in project["optional-dependencies"].items() if not extra.startswith("dev"))
    extras = [line for lines in for_users for line in lines]
    declared = {"runner", *(normal(re.match(r"[\w.-]+", line)[0]) for line in project["dependencies"] + extras)}
    foreign = {name: path for name, path in importers.items() if name not in sys.stdlib_module_names}
    assert {"torch", "optuna", "torch_npu"} <= foreign.keys()
    assert {name: path for name, path in foreign.items() if normal(DISTRIBUTIONS.get(name, name)) not in declared} == {}


def test_no_module_imports_what_windows_lacks(importers):
    assert not importers.keys() & {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [(["--help"], 0, "dataset"), (["epochs=-1"], 1, "epochs"), (["-m", "seed=0,1", "--cfg", "job"], 1, "one run")],
    ids=["help", "refusal", "refused sweep"],
)
@pytest.mark.slow_after(1)
def test_the_command_line_starts_without_posix(tmp_path, arguments, code, expected):
    command = [sys.executable, "-c", WITHOUT_POSIX, *arguments, f"hydra.run.dir={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == code and expected in output and "Traceback" not in output, output
