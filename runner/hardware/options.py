"""The options of the `device` and `amp` groups, and the refusals that need no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from runner.errors import UserError
from runner.utils.bounds import Count, Positive, Probability

ADAM_KINDS = ("adam", "adamw", "npu_fused_adam")
NPU_FUSED_KINDS = ("npu_fused_sgd", "npu_fused_adam")


@dataclass(frozen=True)
class DeviceOptions:
    kind: Literal["auto", "cpu", "cuda", "npu", "mps", "custom"] = "auto"
    index: Count | None = None  # the first card; unset: DEVICE_ID on an NPU, else 0
    transfer_to_npu: bool = False
    channels_last: Literal["auto"] | bool = "auto"
    threads: Annotated[int, Interval(ge=1, le=4096)] | None = None  # of each rank; unset: its share of the cores
    deterministic: bool = False
    tf32: bool | None = True  # on a card, fp32 products may round their inputs to 10 bits; unset: torch's choice
    data_share: Probability = 0.1  # of a card's memory: a dataset within it stays there

    def __post_init__(self) -> None:
        if self.transfer_to_npu and self.kind in ("cpu", "cuda", "mps"):
            raise UserError(f"device.transfer_to_npu=true needs device=npu, not device={self.kind}.")
        if self.channels_last is True and self.kind == "npu":
            raise UserError("An NPU has no channels_last layout. Leave device.channels_last at auto.")
        if self.index and self.kind in ("cpu", "mps"):
            raise UserError(f"device.index={self.index} chooses a card, so it needs device=cuda or device=npu.")


@dataclass(frozen=True)
class AmpOptions:
    """A level of Apex amp and its overrides. An override left at `auto` follows the level."""

    kind: Literal["auto", "O0", "O1", "O2", "O3", "custom"] = "auto"
    dtype: Literal["auto", "float16", "bfloat16"] = "auto"
    keep_batchnorm_fp32: Literal["auto"] | bool = "auto"
    master_weights: Literal["auto"] | bool = "auto"
    loss_scale: Literal["auto", "dynamic"] | Positive = "auto"

    def __post_init__(self) -> None:
        for key in ("keep_batchnorm_fp32", "master_weights"):
            if getattr(self, key) != "auto" and self.kind in ("auto", "O0", "O1"):
                raise UserError(
                    f"amp.{key} has no meaning at amp={self.kind}, where every weight is fp32. "
                    "Remove it, or use amp=O2 or amp=O3."
                )

    @property
    def updates_half_weights(self) -> bool:
        """Whether the optimizer works on half-precision weights, with no fp32 masters behind them."""
        return self.kind == "O3" if self.master_weights == "auto" else not self.master_weights


def check_combination(device: DeviceOptions, amp: AmpOptions, optimizer_kind: str, devices: int) -> None:
    if optimizer_kind in NPU_FUSED_KINDS and device.kind in ("cpu", "cuda", "mps"):
        raise needs_npu(optimizer_kind, device.kind)
    if device.kind == "mps" and devices > 1:
        raise UserError(f"device=mps is a single device, so devices={devices} cannot work. Use devices=1.")
    usable = half_dtypes_for(amp, optimizer_kind)
    if not usable or amp.dtype not in ("auto", *usable):
        raise needs_masters(amp, optimizer_kind)


def half_dtypes_for(amp: AmpOptions, optimizer_kind: str) -> list[str]:
    """The half-precision types that this optimizer can train with at this level, the preferred one first."""
    unusable = {"float16": optimizer_kind in ADAM_KINDS, "bfloat16": optimizer_kind in NPU_FUSED_KINDS}
    return [name for name in ("bfloat16", "float16") if not (amp.updates_half_weights and unusable[name])]


def needs_masters(amp: AmpOptions, optimizer_kind: str) -> UserError:
    causes = []
    if optimizer_kind in ADAM_KINDS:
        causes.append("in float16 Adam's eps and squared gradients round to zero and the weights become NaN")
    if optimizer_kind in NPU_FUSED_KINDS:
        causes.append("torch_npu's fused optimizers refuse bfloat16 weights")
    return UserError(
        f"optimizer={optimizer_kind} cannot update the half-precision weights of amp={amp.kind}: "
        f"{', and '.join(causes)}. Set amp.master_weights=true, or use optimizer=sgd."
    )


def needs_npu(optimizer_kind: str, device_kind: str) -> UserError:
    return UserError(
        f"optimizer={optimizer_kind} runs only on an NPU, and the device is {device_kind}. "
        f"Use device=npu, or optimizer={optimizer_kind.removeprefix('npu_fused_')}, which makes the same updates."
    )
