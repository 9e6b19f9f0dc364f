"""The usual PyTorch script: fp32, a DataLoader with PIL transforms, and the optimizer's defaults.

Images are decoded once and held in memory, as torchvision's MNIST and CIFAR classes hold them. With `--stages`, the
published msModelSlim grows the model in width.
"""

import argparse
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from runner.data.catalog import open_data
from runner.data.options import DatasetOptions
from runner.data.source import Feed
from runner.models.small import LeNet300

_NORMALISE = {
    "mnist": transforms.Normalize([0.1307], [0.3081]),
    "cifar10": transforms.Normalize([0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
}


class Pictures(Dataset):
    def __init__(self, pixels: np.ndarray, labels: list[int], transform: Callable[[Image.Image], Tensor]) -> None:
        self.pixels, self.labels, self.transform = pixels, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def read_pixels(flags: argparse.Namespace) -> list[tuple[np.ndarray, list[int]]]:
    """The training and held-out images as bytes, so that every contender has the same ones."""
    options = DatasetOptions(flags.dataset, str(flags.root), val_fraction=flags.val_fraction, std=1 / 255)
    data, feed = open_data(options, seed=flags.seed, workers=0), Feed(1000, torch.device("cpu"))
    splits = []
    for batches in (data.train_batches(feed, 0, 0, data.info.train_samples), data.eval_batches(feed, "val", None)):
        parts = [(batch.inputs.round().byte().permute(0, 2, 3, 1).squeeze(3), batch.targets) for batch in batches]
        splits.append((torch.cat([part[0] for part in parts]).numpy(), torch.cat([part[1] for part in parts]).tolist()))
    return splits


def datasets(flags: argparse.Namespace) -> tuple[Dataset, Dataset]:
    if flags.dataset == "synthetic":
        made = TensorDataset(torch.randn(flags.samples, 3, 224, 224), torch.randint(1000, (flags.samples,)))
        return made, TensorDataset(*made[:2])
    finish = [transforms.ToTensor(), _NORMALISE[flags.dataset]]
    crop = [transforms.RandomCrop(32, flags.padding)] if flags.padding else []
    augment = [*crop, transforms.RandomHorizontalFlip()] if flags.dataset == "cifar10" else []
    train, held_out = read_pixels(flags)
    return Pictures(*train, transforms.Compose(augment + finish)), Pictures(*held_out, transforms.Compose(finish))


def lr_factor(flags: argparse.Namespace, done: float) -> float:
    """The runner's warm-up and linear decay."""
    if done < flags.warmup_epochs:
        return 0.01 + 0.99 * done / flags.warmup_epochs
    return 1 - (done - flags.warmup_epochs) / (flags.epochs - flags.warmup_epochs)


def accuracy(model: nn.Module, loader: DataLoader, device: torch.device) -> float:
    model.eval()
    with torch.no_grad():
        right = sum((model(images.to(device)).argmax(1).cpu() == labels).sum().item() for images, labels in loader)
    return 100 * right / len(loader.dataset)  # type: ignore[arg-type]


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["mnist", "cifar10", "synthetic"])
    parser.add_argument("model")
    parser.add_argument("--root", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--stages", type=int, nargs="+", help="msModelSlim's epochs_each_stage")
    parser.add_argument("--nesterov", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="bfloat16 and channels_last, as a tuned script has")
    for name, default in {"epochs": 1, "batch-size": 128, "samples": 64, "padding": 0, "workers": 0, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("lr", "weight-decay", "label-smoothing", "warmup-epochs", "val-fraction"):
        parser.add_argument(f"--{name}", type=float, default=0.0)
    return parser


def main() -> None:
    flags = arguments().parse_args()
    torch.manual_seed(flags.seed)
    device = torch.device(flags.device)
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if flags.autocast and device.type != "npu" else torch.preserve_format
    train_set, held_out = datasets(flags)
    loader = DataLoader(train_set, flags.batch_size, True, num_workers=flags.workers, pin_memory=device.type != "cpu")
    optimizer: torch.optim.Optimizer
    if flags.model == "lenet300":
        model = LeNet300().to(device)
        optimizer = torch.optim.Adam(model.parameters(), flags.lr)
    else:
        classes = 10 if flags.dataset == "cifar10" else 1000
        model = torchvision.models.get_model(flags.model, num_classes=classes).to(device, memory_format=layout)
        weights = [parameter for name, parameter in model.named_parameters() if parameter.ndim > 1 or "fc." in name]
        norms = [parameter for parameter in model.parameters() if parameter not in set(weights)]
        groups = [{"params": weights}, {"params": norms, "weight_decay": 0.0}]
        optimizer = torch.optim.SGD(groups, flags.lr, 0.9, 0, flags.weight_decay, flags.nesterov)
    if flags.stages:
        from msmodelslim.pytorch.sparse import sparse_model_width

        sparse_model_width(model, optimizer, len(loader), flags.stages)

    epochs = []
    for epoch in range(flags.epochs):
        model.train()
        start = time.perf_counter()
        for step, (images, labels) in enumerate(loader):
            optimizer.zero_grad()
            images, labels = (
                images.to(device, non_blocking=True, memory_format=layout),
                labels.to(device, non_blocking=True),
            )
            with torch.autocast(device.type, torch.bfloat16, enabled=flags.autocast):
                loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=flags.label_smoothing)
            loss.backward()
            # Set after the forward pass, in which msModelSlim resets the rate at each growth.
            for group in optimizer.param_groups:
                group["lr"] = flags.lr * lr_factor(flags, epoch + step / len(loader))
            optimizer.step()
        loss.item()  # waits for the device
        seconds = time.perf_counter() - start
        epochs.append({"train_seconds": seconds, "val_acc1": accuracy(model, DataLoader(held_out, 500), device)})

    if device.type in ("cuda", "npu"):
        peak = getattr(torch, device.type).max_memory_allocated()
    else:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    totals = {"train_seconds": sum(row["train_seconds"] for row in epochs), "val_acc1": epochs[-1]["val_acc1"]}
    params = sum(parameter.numel() for parameter in model.parameters())
    print(json.dumps(totals | {"epochs": epochs, "params": params, "peak_memory_bytes": peak}))


if __name__ == "__main__":
    main()
