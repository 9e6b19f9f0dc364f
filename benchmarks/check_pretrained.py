"""The logits of `mode=eval` on JPEG photographs, against torchvision's ResNet-50 behind the standard PIL pipeline."""

import argparse
import contextlib
import io
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from runner import cli
from runner.config.overrides import quote

_MODEL = "timm/resnet50.a1_in1k"
_TOLERANCE = 1e-3  # for fp32, where only the order of additions may differ


def _reference_logits(weights: Path, photos: list[Path]) -> Tensor:
    """Uses none of the runner's code."""
    model = torchvision.models.resnet50().eval()
    model.load_state_dict(safetensors.torch.load_file(weights))
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    pipeline = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    )
    with torch.no_grad():
        return torch.cat([model(pipeline(Image.open(photo).convert("RGB"))[None]) for photo in photos])


def _write_tree(root: Path, photos: list[Path]) -> None:
    """The photographs, in order, as the validation images of the first of 1,000 classes."""
    for label in range(1000):
        (root / "train" / f"{label:04}").mkdir(parents=True)
        Image.new("RGB", (1, 1)).save(root / "train" / f"{label:04}" / "0.JPEG")
    (root / "val" / "0000").mkdir(parents=True)
    for number, photo in enumerate(photos):
        shutil.copyfile(photo, root / "val" / "0000" / f"{number:06}.JPEG")


def _runner_logits(weights: Path, scratch: Path, level: str, count: int) -> Tensor:
    """Listens to the model during a real command."""
    outputs = []

    def record(module: nn.Module, inputs: object, output: Tensor) -> None:
        if isinstance(module, torchvision.models.ResNet):
            outputs.append(output.detach())

    paths = {"weights": weights, "dataset.root": scratch / "tree", "hydra.run.dir": scratch / level}
    command = ["mode=eval", "model=resnet50", "dataset=imagenet", "device=cpu", "workers=0", f"amp={level}"]
    command += ["batch_size=16", *(f"{key}={quote(str(path))}" for key, path in paths.items())]
    with nn.modules.module.register_module_forward_hook(record), contextlib.redirect_stdout(io.StringIO()):
        if cli.main(command):
            raise SystemExit("mode=eval failed.")
    # Earlier passes only measure the model.
    return torch.cat(outputs[-((count + 15) // 16) :]).float()


def _download() -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise SystemExit(f"Install huggingface_hub, or give {_MODEL}'s model.safetensors as --weights.") from None
    return Path(hf_hub_download(_MODEL, "model.safetensors"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder that is searched for JPEG files")
    parser.add_argument("--weights", type=Path, help=f"a ResNet-50 safetensors file (default: download {_MODEL})")
    parser.add_argument("--limit", type=int, default=32, help="photographs to use at most (default: 32)")
    flags = parser.parse_args(argv)
    photos = sorted(path for path in flags.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))[: flags.limit]
    if not photos:
        parser.error(f"there are no JPEG files in {flags.photos}")
    if flags.weights and not flags.weights.is_file():
        parser.error(f"{flags.weights} is not a file")

    weights = (flags.weights or _download()).absolute()
    expected = _reference_logits(weights, photos)
    with tempfile.TemporaryDirectory() as scratch:
        _write_tree(Path(scratch, "tree"), photos)
        results = {level: _runner_logits(weights, Path(scratch), level, len(photos)) for level in ("O0", "O1")}

    print(f"\n{len(photos)} photographs; the reference's logits span {expected.min():.1f} to {expected.max():.1f}\n")
    print("| amp | Largest difference in a logit | Same top-1 |\n|---|---|---|")
    for level, logits in results.items():
        same = int((logits.argmax(1) == expected.argmax(1)).sum())
        print(f"| {level} | {(logits - expected).abs().max():.1e} | {same} of {len(photos)} |")
    names = torchvision.models.ResNet50_Weights.IMAGENET1K_V1.meta["categories"]
    guesses = (f"{photo.name}: {names[logits.argmax()]}" for photo, logits in zip(photos, results["O0"], strict=True))
    print(f"\n{'; '.join(guesses)}")
    if not (results["O0"] - expected).abs().max() <= _TOLERANCE:
        raise SystemExit(f"The fp32 logits differ by more than {_TOLERANCE}.")


if __name__ == "__main__":
    main()
