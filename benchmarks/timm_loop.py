"""ResNet-50 from timm's own model, loader and optimizer, with autocast and channels_last.

It stands in for timm's train.py, which its package does not include.
"""

import argparse
import json
import time

import timm
import timm.data
import timm.optim
import torch

from runner.hardware.devices import open_device
from runner.hardware.options import DeviceOptions
from runner.utils.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--root", required=True)
    for name in ("batch-size", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    flags = parser.parse_args()
    torch.manual_seed(flags.seed)
    device = open_device(DeviceOptions(flags.device))  # for cudnn.benchmark and TF32, which train.py turns on too
    place, layout = device.torch_device, torch.contiguous_format if device.kind == "npu" else torch.channels_last
    dtype = torch.bfloat16 if device.accelerates(torch.bfloat16) else torch.float16
    model = timm.create_model("resnet50").to(place, memory_format=layout)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.001, weight_decay=2e-5)
    scaler = torch.GradScaler(place.type, enabled=device.kind != "cpu" and dtype == torch.float16)
    dataset = timm.data.create_dataset("", flags.root, "train", is_training=True)
    settings = {"is_training": True, "color_jitter": None, "num_workers": len(usable_cores()), "device": place}
    loader = timm.data.create_loader(dataset, (3, 224, 224), flags.batch_size, **settings)
    epochs = []
    for _ in range(2):
        start, samples = time.perf_counter(), 0
        for images, labels in loader:
            with torch.autocast(place.type, dtype, enabled=device.accelerates(dtype)):
                loss = torch.nn.functional.cross_entropy(model(images.contiguous(memory_format=layout)), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            samples += len(labels)
        device.synchronize()
        epochs.append({"images_per_second": samples / (time.perf_counter() - start)})
    print(json.dumps({"epochs": epochs}))


if __name__ == "__main__":
    main()
