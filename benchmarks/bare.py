"""A hand-written ResNet-18 loop with the runner's settings, to show what the runner's own machinery costs."""

import argparse
import json
import time

import torch
import torchvision

from runner.hardware.cpu_convolutions import guard_strided_1x1, use_matrix_products
from runner.hardware.devices import open_device
from runner.hardware.options import AmpOptions, DeviceOptions
from runner.hardware.precision import choose_precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for name in ("samples", "batch-size", "epochs", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    flags = parser.parse_args()
    torch.manual_seed(flags.seed)
    device = open_device(DeviceOptions(flags.device))  # for its thread and allocator settings
    place = device.torch_device
    model = torchvision.models.resnet18(num_classes=10)
    precision = choose_precision(AmpOptions(), device, model, "sgd")
    layout = torch.channels_last if device.wants_channels_last(model) else torch.contiguous_format
    model.to(place, memory_format=layout)
    if device.kind == "cpu":
        guard_strided_1x1(model)
        use_matrix_products(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=device.has_fused_optimizers)
    images = torch.randn(flags.samples, 32, 32, 3, device=place)
    labels = torch.randint(10, (flags.samples,), device=place)

    epochs = []
    for _ in range(flags.epochs):
        start = time.perf_counter()
        for batch in torch.randperm(flags.samples).to(place).split(flags.batch_size):
            with torch.autocast(place.type, precision.dtype, enabled=precision.autocasts):
                logits = model(images[batch].permute(0, 3, 1, 2).contiguous(memory_format=layout))
            torch.nn.functional.cross_entropy(logits.float(), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        device.synchronize()
        epochs.append({"train_seconds": time.perf_counter() - start})
    print(json.dumps({"epochs": epochs}))


if __name__ == "__main__":
    main()
