"""The versions in use, and whether they suit each other. A pair that no rule covers is unknown, and not a failure."""

import importlib.metadata
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch

from runner.check.session import CheckError, Passed, Session
from runner.hardware import ascend

# The CANN release for each torch-npu, from COMPATIBILITY.en.md of github.com/Ascend/pytorch.
_TORCH_NPU_FOR_CANN = {
    "8.3.RC1": ("2.7.1", "2.8.0"),
    "8.5.0": ("2.7.1.post2", "2.8.0.post2", "2.9.0"),
    "9.0.0": ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2"),
    "9.1.0": ("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"),
}
CLASH, UNKNOWN = "clash", "unknown"

Findings = Iterator[tuple[str, str]]  # one of those two, and a sentence. Versions that suit each other give none


def check_versions(session: Session) -> Passed:
    findings = list(_findings(session))
    if clashes := [text for verdict, text in findings if verdict == CLASH]:
        raise CheckError(" ".join(clashes))
    return " ".join(["No clash is known.", *(text for _, text in findings)]) if findings else "they suit each other", {}


def _findings(session: Session) -> Findings:
    kind = session.asked["device"].get("kind")
    for package in ("torchvision", "torch_npu") if kind in ("auto", "npu") else ("torchvision",):
        with suppress(importlib.metadata.PackageNotFoundError):
            yield from judge_requirement(package, importlib.metadata.requires(package) or [], str(torch.__version__))
    try:
        torch.ones(1).numpy()
    except RuntimeError as error:
        yield CLASH, f"torch cannot use this NumPy ({error}). Install the NumPy that it was built for."
    if kind in ("auto", "cuda") and torch.version.cuda:
        yield from _cuda_findings(session)
    if kind in ("auto", "npu") and ascend.is_installed():
        yield from _ascend_findings(session)


def judge_requirement(package: str, requirements: list[str], torch_version: str) -> Findings:
    """By what the package itself declares."""
    declared = (re.match(r"torch\s*\(?(==|>=)\s*(\d+\.\d+(?:\.\d+)?)", line) for line in requirements)
    if (found := next(filter(None, declared), None)) is None:
        yield UNKNOWN, f"{package} does not say which torch it takes."
        return
    wanted, actual = (tuple(map(int, re.findall(r"\d+", text)[:3])) for text in (found[2], torch_version))
    if actual[: len(wanted)] != wanted and not (found[1] == ">=" and actual > wanted):
        both = f"{package} asks for torch{found[1]}{found[2]}, and torch is {torch_version}."
        yield (UNKNOWN, both) if actual[:2] == wanted[:2] else (CLASH, f"{both} Install the two from the same release.")


def judge_cann(torch_npu: str, cann: str) -> Findings:
    """Ascend lists the pairs that it recommends, and does not say that others fail."""
    listed = next((it for it, own in _TORCH_NPU_FOR_CANN.items() if torch_npu.partition("+")[0] in own), None)
    if listed is None:
        yield UNKNOWN, f"Which CANN suits torch_npu {torch_npu} is unknown: see Ascend's table."
    elif cann.upper() != listed:
        yield UNKNOWN, f"Ascend pairs torch_npu {torch_npu} with CANN {listed}, and this CANN is {cann}."


def judge_kernels(capability: tuple[int, int], architectures: list[str]) -> Findings:
    """Machine code (sm_) runs on its own generation from its version on. The driver compiles PTX (compute_)."""
    own, names = 10 * capability[0] + capability[1], " ".join(architectures)
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", names)]
    if any(kind == "sm" and number // 10 == own // 10 and number <= own for kind, number in built):
        return
    if not built or any(kind == "compute" and number <= own for kind, number in built):
        yield UNKNOWN, f"torch lists no kernels for sm_{own}; the driver may be able to compile them."
    else:
        cure = "Install a build of torch for a CUDA release that supports the card."
        yield CLASH, f"This card is sm_{own}, and torch has kernels only for {names}. {cure}"


def _cuda_findings(session: Session) -> Findings:
    session.send(versions={"cuda": torch.version.cuda, "nvidia_driver": _nvidia_driver()})
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of a driver that is too old
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        yield from ((CLASH, str(warning.message)) for warning in caught)
        return
    index = session.asked["device"].get("index") or 0
    if index < torch.cuda.device_count():  # otherwise the `device` check has the cure
        session.send(versions={"card": torch.cuda.get_device_name(index)})
        yield from judge_kernels(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list())
    session.send(versions={"cudnn": str(torch.backends.cudnn.version())})  # raises if another cuDNN was loaded


def _nvidia_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return UNKNOWN


def _ascend_findings(session: Session) -> Findings:
    if problem := ascend.import_problem():
        yield CLASH, problem
        return
    torch_npu = sys.modules["torch_npu"]
    cann, driver = (torch_npu.utils.get_cann_version(part) or UNKNOWN for part in ("CANN", "DRIVER"))
    session.send(versions={"torch_npu": str(torch_npu.__version__), "cann": cann, "ascend_driver": driver})
    yield from judge_cann(str(torch_npu.__version__), cann)
