"""The versions in use, and whether they suit each other. A pair that no rule covers is unknown, and not a failure."""

import importlib.metadata
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from runner import __version__
from runner.check.outcome import CheckError, Passed
from runner.check.session import Session

# The CANN release for each torch-npu, from COMPATIBILITY.en.md of github.com/Ascend/pytorch.
_TORCH_NPU_FOR_CANN = {
    "8.3.RC1": ("2.7.1", "2.8.0"),
    "8.5.0": ("2.7.1.post2", "2.8.0.post2", "2.9.0"),
    "9.0.0": ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2"),
    "9.1.0": ("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"),
}
_UNKNOWN = "unknown"


class Finding(NamedTuple):
    verdict: Literal["suits", "clashes", "unknown"]
    text: str


def installed_versions() -> dict[str, str]:
    """Those that can be read without importing anything."""
    versions = {"runner": __version__, "system": platform.platform(), "python": platform.python_version()}
    for name in ("torch", "torchvision", "numpy", "torch_npu"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def check_versions(session: Session) -> Passed:
    import torch

    findings = [
        judge_requirement(name, importlib.metadata.requires(name) or [], str(torch.__version__))
        for name in ("torchvision", *["torch_npu"] * _wants(session, "npu"))
        if name in installed_versions()
    ]
    findings += [_judge_numpy(), *_cuda_findings(session), *_ascend_findings(session)]
    figures = {"findings": [finding._asdict() for finding in findings]}
    if clashes := [text for verdict, text in findings if verdict == "clashes"]:
        raise CheckError(" ".join(clashes), figures)
    unknown = [text for verdict, text in findings if verdict == _UNKNOWN]
    return " ".join(["No clash is known.", *unknown]) if unknown else "they suit each other", figures


def judge_requirement(package: str, requirements: list[str], torch_version: str) -> Finding:
    """By what the package itself declares."""
    declared = (re.match(r"torch\s*\(?(==|>=)\s*(\d+\.\d+(?:\.\d+)?)", line) for line in requirements)
    if (found := next(filter(None, declared), None)) is None:
        return Finding("unknown", f"{package} does not say which torch it takes.")
    wanted, actual = (tuple(map(int, re.findall(r"\d+", text)[:3])) for text in (found[2], torch_version))
    both = f"{package} asks for torch{found[1]}{found[2]}, and torch is {torch_version}"
    if actual[: len(wanted)] == wanted or (found[1] == ">=" and actual > wanted):
        return Finding("suits", f"{both}.")
    if actual[:2] == wanted[:2]:
        return Finding("unknown", f"{both}.")
    return Finding("clashes", f"{both}. Install the two from the same release.")


def judge_cann(torch_npu: str, cann: str) -> Finding:
    """Ascend lists the pairs that it recommends, and does not say that others fail."""
    listed = next((it for it, own in _TORCH_NPU_FOR_CANN.items() if torch_npu.partition("+")[0] in own), None)
    if listed is None:
        return Finding("unknown", f"Which CANN suits torch_npu {torch_npu} is unknown: see Ascend's table.")
    text = f"Ascend pairs torch_npu {torch_npu} with CANN {listed}"
    if cann.upper() == listed:
        return Finding("suits", f"{text}.")
    return Finding("unknown", f"{text}; whether this one ({cann}) suits it is unknown.")


def judge_kernels(capability: tuple[int, int], architectures: list[str]) -> Finding:
    """Machine code (sm_) runs on its own generation from its version on. The driver compiles PTX (compute_)."""
    own = 10 * capability[0] + capability[1]
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))]
    if any(kind == "sm" and number // 10 == own // 10 and number <= own for kind, number in built):
        return Finding("suits", f"torch has kernels for this card (sm_{own}).")
    if not built or any(kind == "compute" and number <= own for kind, number in built):
        return Finding("unknown", f"torch lists no kernels for sm_{own}; the driver may be able to compile them.")
    return Finding(
        "clashes",
        f"This card is sm_{own}, and torch has kernels only for {' '.join(architectures)}. "
        "Install a build of torch for a CUDA release that supports the card.",
    )


def _wants(session: Session, kind: str) -> bool:
    return session.asked["device"].get("kind") in (kind, "auto")


def _judge_numpy() -> Finding:
    import torch

    try:
        torch.ones(1).numpy()
    except RuntimeError as error:
        return Finding("clashes", f"torch cannot use this NumPy ({error}). Install the NumPy that it was built for.")
    return Finding("suits", "torch and NumPy exchange arrays.")


def _cuda_findings(session: Session) -> Iterator[Finding]:
    import torch

    if not (_wants(session, "cuda") and torch.version.cuda):
        return
    session.tell(versions={"cuda": torch.version.cuda, "nvidia_driver": _nvidia_driver()})
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of a driver that is too old
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        yield from (Finding("clashes", str(warning.message)) for warning in caught)
        return
    index = session.asked["device"].get("index") or 0
    if index < torch.cuda.device_count():  # otherwise the `device` check has the cure
        session.tell(versions={"card": torch.cuda.get_device_name(index)})
        yield judge_kernels(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list())
    session.tell(versions={"cudnn": str(torch.backends.cudnn.version())})  # raises if another cuDNN was loaded


def _nvidia_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return _UNKNOWN


def _ascend_findings(session: Session) -> Iterator[Finding]:
    from runner.hardware import ascend

    if not (_wants(session, "npu") and ascend.is_installed()):
        return
    if problem := ascend.import_problem():
        yield Finding("clashes", problem)
        return
    torch_npu = sys.modules["torch_npu"]
    cann, driver = (torch_npu.utils.get_cann_version(part) or _UNKNOWN for part in ("CANN", "DRIVER"))
    session.tell(versions={"torch_npu": str(torch_npu.__version__), "cann": cann, "ascend_driver": driver})
    yield judge_cann(str(torch_npu.__version__), cann)
