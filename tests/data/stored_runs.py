"""Writes stored_runs.tar.xz: runs of format 2 on data that new runs read otherwise, and what that release made of them.

Run it in a checkout of commit 52d59f5: python path/to/stored_runs.py
"""

import csv
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
MODEL = ("model=convnet", "model.width=4", "model.blocks=1", "workers=0", "device=cpu", "amp=O0")
TRAINING = ("dataset.image_size=8", "batch_size=8", "epochs=1", "scheduler=constant")
TABLES = {
    "letters": "ABab",
    "codes": ["0101", "0102", "101", "0102"],
    "russian": ["ель", "дуб"] * 2,
    "quotes": ["oak", '"yew', "oak", "yew"],
}
CASES = [*TABLES, "grades", "unsplit", "birds", "phones", "chalk", "signed", "pages", "shards", "guessed"]


def data_of(case, folder):
    return f"dataset.{'name' if case == 'guessed' else 'root'}={folder / case}"


def outcome(run, case, folder, step):
    """What scoring, predicting or resuming gives. `run` takes a command's arguments and its run folder."""
    weights, out = f"weights={folder / 'runs' / case / 'checkpoint.pth.tar'}", folder / "out" / case / step
    if step == "predict":
        run(["mode=predict", weights, f"inputs={folder / 'inputs'}", "amp=O0", "workers=0"], out)
        rows = csv.DictReader((out / "predictions.csv").read_text("utf-8").splitlines())
        return {f"{row['path']} {row['label']}": float(row["probability"]) for row in rows}
    if step == "eval":
        run(["mode=eval", weights, data_of(case, folder), "amp=O0", "workers=0"], out)
        return {key: json.loads((out / "summary.json").read_text())[key] for key in ("val_samples", "val_loss")}
    run([f"resume={shutil.copytree(folder / 'runs' / case, out)}", data_of(case, folder), "epochs=2"], None)
    *_, last = csv.DictReader((out / "metrics.csv").read_text().splitlines())
    return {key: float(last[key]) for key in ("train_loss", "val_loss")}


def write_data(root):
    def put(name, image, **options):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, **options)

    shards = {split: tarfile.open(root / f"{split}.tar", "w") for split in ("train", "val")}  # noqa: SIM115
    for n in range(24):
        noise = np.random.default_rng(n).integers(0, 256, (4, 4, 3), np.uint8)
        photo, split, name = Image.fromarray(noise), ("train", "train", "val")[n % 3], "ab"[n % 2]
        for case, cells in TABLES.items():
            put(f"{case}/train/{n}.png", photo)
            with (root / case / "train.csv").open("a", encoding="cp1251") as table:
                table.write(f"{n}.png,{cells[n % 4]}\n")
        put(f"grades/{split}/{(1, 2, 10, 11)[n % 4]}/{n}.png", photo)
        put(f"unsplit/{name}/{n}.png", photo)
        put(f"unsplit/{name}/{n} (1).png", photo)
        put(f"birds/{('birds/images', 'segmentations')[n // 12]}/{name}/{n}.png", photo)
        put(f"phones/{split}/{name}/{n}.{'avif' if n % 5 == 0 else 'png'}", photo)
        put(f"guessed/{name}/{n}{'_training_' * (n < 16)}.png", photo)
        chalk = Image.fromarray(np.dstack([np.full_like(noise, 250), noise[..., 0]]))
        signed = Image.fromarray(noise[..., 0].astype(np.int32) * 4 - 500)
        for case, image, more in (("chalk", chalk, []), ("signed", signed, []), ("pages", photo, [chalk])):
            put(f"{case}/{split}/{name}/{n}.tif", image, save_all=True, append_images=more)
            put(f"inputs/{case}.tif", image, save_all=True, append_images=more)
        photo.save(png := io.BytesIO(), "PNG")
        for extension, content in (("rgb.png", png.getvalue()), ("cls", name.encode())):
            member = tarfile.TarInfo(f"part{n // 12}/{n}.{extension}")
            member.size = len(content)
            shards[split].addfile(member, io.BytesIO(content))
    (root / "shards").mkdir()
    for split, shard in shards.items():
        shard.close()
        (root / f"{split}.tar").rename(root / f"shards/{split}.tar")


def main():
    from runner.cli import main as command

    def run(arguments, out):
        assert command(arguments + [f"hydra.run.dir={out}"] * bool(out)) == 0

    write_data(folder := Path(tempfile.mkdtemp()))
    expected = {}
    for case in CASES:
        kind = "huggingface" if case == "guessed" else "folder"
        run([*MODEL, *TRAINING, f"dataset={kind}", data_of(case, folder)], stored := folder / "runs" / case)
        for path in stored.iterdir():
            if path.name not in ("checkpoint.pth.tar", "metrics.csv"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        expected[case] = {step: outcome(run, case, folder, step) for step in ("eval", "predict", "resume")}
    shutil.rmtree(folder / "out")
    (folder / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    main()
