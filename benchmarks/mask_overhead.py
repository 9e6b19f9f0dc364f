"""What holding masks adds to a ResNet's training step."""

import argparse
import statistics
import time
from contextlib import closing

import torch
from torch import nn

from runner.hardware.devices import Device, open_device
from runner.hardware.options import AmpOptions, DeviceOptions
from runner.hardware.precision import choose_precision
from runner.hardware.ranks import Ranks
from runner.hardware.startup import prepare_process
from runner.models.zoo import torchvision_model
from runner.optim.optimizers import optimizer_factory
from runner.optim.options import SgdOptions
from runner.sparse.pruning.masks import HoldMasks, prunable_names
from runner.sparse.pruning.selection import prune_smallest
from runner.sparse.stages import LiveWeights, StepHook
from runner.training.engine import Engine

_WARM_UP = 2


class _Contender:
    """The engine and the hook of a run, stepped in the loop's order."""

    def __init__(self, flags: argparse.Namespace, device: Device, sparsity: float) -> None:
        torch.manual_seed(0)
        model = torchvision_model(flags.model)
        self.precision = choose_precision(AmpOptions(kind=flags.amp), device, model, "sgd")
        make_optimizer = optimizer_factory(SgdOptions(lr=1e-3), device)
        self._device = device
        self._engine = engine = Engine(
            model, device=device, precision=self.precision, ranks=Ranks(), make_optimizer=make_optimizer
        )
        engine.train()
        self._hook = StepHook()
        if sparsity:
            masks = {
                name: torch.ones(engine.parameters[name].shape, dtype=torch.bool) for name in prunable_names(model)
            }
            masks = prune_smallest(engine.parameters, masks, round(sparsity * sum(map(torch.numel, masks.values()))))
            self._hook = HoldMasks(
                masks,
                LiveWeights(engine.parameters, None, engine.weights, engine.moments, engine.device.multiplies_integers),
            )

    def seconds_for_step(self, images: torch.Tensor, labels: torch.Tensor) -> float:
        engine = self._engine
        self._device.synchronize()
        start = time.perf_counter()
        engine.backward(nn.functional.cross_entropy(engine.forward(images), labels))
        with torch.no_grad():
            self._hook.before_step(1)
        engine.step(1.0)
        with torch.no_grad():
            self._hook.after_step(1)
            engine.publish()
        self._device.synchronize()
        return time.perf_counter() - start


def _summary(values: list[float], unit: str) -> str:
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.1f}{unit} | {low:.1f} to {high:.1f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="resnet50", help="a torchvision classifier")
    parser.add_argument("--image-size", type=int, default=224, help="pixels")
    parser.add_argument("--batch-size", type=int, default=16, help="smaller batches make the masks' share larger")
    parser.add_argument("--sparsity", type=float, default=0.9, help="of the masked model")
    parser.add_argument("--steps", type=int, default=20, help="timed pairs of steps")
    parser.add_argument("--amp", default="auto", choices=["auto", "O0", "O1", "O2", "O3"], help="as amp=")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "npu", "mps"], help="as device=")
    flags = parser.parse_args(argv)
    if flags.steps < 2 or not 0 < flags.sparsity < 1:
        parser.error("--steps must be at least 2, and --sparsity between 0 and 1")

    prepare_process([flags.device])
    with closing(open_device(DeviceOptions(kind=flags.device))) as device:
        contenders = {"dense": _Contender(flags, device, 0), "masked": _Contender(flags, device, flags.sparsity)}
        images = torch.randn(flags.batch_size, 3, flags.image_size, flags.image_size).to(device.torch_device)
        labels = torch.randint(1000, (flags.batch_size,)).to(device.torch_device)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for step in range(_WARM_UP + flags.steps):
            for name in sorted(contenders, reverse=step % 2 == 1):  # neither always goes first
                seconds = contenders[name].seconds_for_step(images, labels)
                if step >= _WARM_UP:
                    times[name].append(1000 * seconds)
        precision = contenders["dense"].precision
        print(
            f"\n{flags.model}, {flags.image_size} px, batch {flags.batch_size}, {precision.level} "
            f"{precision.dtype_name}, {device.description}; {flags.steps} pairs of steps\n"
        )
    overheads = [100 * (masked / dense - 1) for dense, masked in zip(times["dense"], times["masked"], strict=True)]
    print("| Step | Median | Quartiles |\n|---|---|---|")
    print(f"| dense | {_summary(times['dense'], ' ms')} |")
    print(f"| holding masks at {flags.sparsity:.0%} | {_summary(times['masked'], ' ms')} |")
    print(f"| overhead, pair by pair (target: under 10%) | {_summary(overheads, '%')} |")


if __name__ == "__main__":
    main()
