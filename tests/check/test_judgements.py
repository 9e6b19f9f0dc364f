"""What is concluded from versions and timings, and what is kept out of the report."""

import sys
from pathlib import Path

import pytest

from runner.check.report import advice, anonymous, speed_table
from runner.check.session import Hardware
from runner.check.versions import judge_cann, judge_kernels, judge_requirement

GPU = Hardware("cuda", "", 1, None, *[["bfloat16", "float16"]] * 2, ["channels_last", "contiguous"], True)


def verdict_of(findings):
    return " ".join(verdict for verdict, _ in findings) or "suits"


@pytest.mark.parametrize(
    ("line", "torch", "verdict"),
    [
        ("torch==2.7.1+cpu", "2.7.1", "suits"),
        ("torch (==2.9.0)", "2.9.0+cu128", "suits"),
        ("torch==2.14.0.*", "2.14.1", "unknown"),
        ("torch==2.7.1", "2.10.0", "clash"),
        ("torch (>=2.9.0)", "2.10.0a0+git12", "suits"),
        ("torch (>=2.14.0)", "2.9.1", "clash"),
        ("torch", "2.9.1", "unknown"),
    ],
)
def test_a_package_is_held_to_the_torch_that_it_asks_for(line, torch, verdict):
    assert verdict_of(judge_requirement("it", ["torchdata==0.1.0", line], torch)) == verdict


def test_a_pair_that_ascend_does_not_list_is_unknown():
    assert [*judge_cann("2.7.1", "8.3.RC1"), *judge_cann("2.9.0+git1", "8.5.0")] == []
    assert verdict_of(judge_cann("2.99.0", "8.5.0")) == verdict_of(judge_cann("2.7.1", "8.2.RC1")) == "unknown"
    assert "8.3.RC1" in dict(judge_cann("2.7.1", "unknown"))["unknown"]


@pytest.mark.parametrize(
    ("capability", "built", "verdict"),
    [
        ((8, 9), "sm_75 sm_86 sm_90a", "suits"),
        ((8, 0), "sm_86 sm_90", "clash"),
        ((7, 0), "sm_75 sm_120 compute_120", "clash"),
        ((12, 0), "sm_80 sm_90", "clash"),
        ((12, 0), "sm_90 compute_90", "unknown"),
    ],
)
def test_whether_the_build_has_kernels_for_the_card(capability, built, verdict):
    assert verdict_of(judge_kernels(capability, built.split())) == verdict


def timing(dtype, layout, full, quarter=0.01, plain=0.1, batch_size=128):
    stages = [{"width": "quarter", "step_flops": 2e11, "step_seconds": quarter}]
    stages.append({"width": "full", "step_flops": 32e11, "step_seconds": full})
    sizes = {"batch_size": batch_size, "image_size": 224}
    return {"dtype": dtype, "layout": layout, "stages": stages, "plain_step_seconds": plain, **sizes}


def test_advice_comes_only_where_it_matters():
    usual = timing("bfloat16", "channels_last", 0.1)
    assert speed_table([usual]).splitlines()[3].split()[-4:] == ["100.0", "ms", "3,200.00", "1,280.0"]
    assert list(advice([usual, timing("float16", "channels_last", 0.095)], GPU)) == []
    assert list(advice([usual, timing("float16", "channels_last", 0.05, batch_size=64)], GPU)) == []
    (faster,) = advice([usual, timing("float16", "contiguous", 0.08)], GPU)
    assert faster.startswith("amp.dtype=float16 device.channels_last=false is 1.25 times as fast")
    small, behind = advice([timing("bfloat16", "channels_last", 0.1, quarter=0.09, plain=0.05)], GPU)
    assert "6% of the FLOPs but takes 90% of the time" in small and "2.00 times as long" in behind


def test_names_paths_and_secrets_are_taken_out(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/ann"))
    monkeypatch.setattr("getpass.getuser", lambda: "ann")
    monkeypatch.setattr("platform.node", lambda: "gpu7.lab.example")
    monkeypatch.setattr(sys, "prefix", "/usr/local")
    monkeypatch.setattr(sys, "path", ["/data/project x/lib"])
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefg")
    cleaned = {
        'File "/data/project x/lib/torch/a.py"': 'File ".../torch/a.py"',
        "/home/ann/log and /scratch/ann_2": "~/log and /scratch/<user>_2",
        "gpu7:123 NCCL WARN hf_abcdefg": "<host>:123 NCCL WARN <secret>",
        "https://me:pw@proxy.example": "https://<secret>@proxy.example",
        "cannot source /usr/local/Ascend/cann/set_env.sh": "cannot source /usr/local/Ascend/cann/set_env.sh",
    }
    assert {text: anonymous(text) for text in cleaned} == cleaned
