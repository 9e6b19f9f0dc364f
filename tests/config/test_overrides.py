import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.overrides import quote, split_arguments, value_of
from tests.support import TINY


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text(alphabet="ab1/. -_é日\\\"'()[]{}=#,:~*", min_size=1))
def test_quoted_text_parses_back_to_itself(text):
    assert OverridesParser.create().parse_override(f"key={quote(text)}").value() == text


def test_list_split_by_the_shell_is_rejoined_and_flags_may_stand_anywhere():
    arguments = ["sparse=width", "-m", "sparse.epochs_each_stage=[10,", "20,", "-1]", "seed=0,1"]
    assert split_arguments(arguments) == (["-m"], ["sparse=width", "sparse.epochs_each_stage=[10,20,-1]", "seed=0,1"])


def test_home_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    assert value_of(split_arguments(["dataset.root=~/data [1]"])[1], "dataset.root") == "/home/zoë/data [1]"


def test_paths_are_swept_only_in_a_sweep():
    assert value_of(split_arguments(["weights=/a,b"])[1], "weights") == "/a,b"
    (swept,) = split_arguments(["-m", "weights=/a é,/b"])[1]
    assert [item.text if hasattr(item, "text") else item for item in _choices(swept)] == ["/a é", "/b"]


def _choices(override):
    return OverridesParser.create().parse_override(override).value().list


@pytest.mark.parametrize("name", ["my run (2) [a=b] #1, é 日本", "2024"])
@pytest.mark.slow_after(1)
def test_awkward_folder_trains_resumes_and_evaluates(run_cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert run_cli(*TINY, "epochs=1", folder=name).code == 0
    assert len(run_cli(f"resume={name}", "epochs=2").metrics) == 2
    assert run_cli("mode=eval", f"weights={name}").code == 0
