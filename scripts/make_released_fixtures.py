"""Writes tests/released/format_N with the code of the commit that released that format.

    python scripts/make_released_fixtures.py 2

Run it only to add a case. What a release wrote does not change, so a failing test is never cured here.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from PIL import ExifTags, Image

ROOT = Path(__file__).resolve().parents[1]
COMMITS = {1: "b9ef5c3", 2: "52d59f5"}


class Case(NamedTuple):
    line: str
    stop_at: int  # the step at which a copy of the run is stopped and stored
    since: int = 1  # the first format whose release can run it
    to_resume: str = ""  # what must be named again once the files have moved
    to_score: str = ""


# Every command runs in the folder that is stored. amp=auto would depend on the processor.
CPU = "workers=0 device=cpu amp=O0"
# Four steps an epoch, the last of them short.
DATA = f"{CPU} batch_size=16 dataset=synthetic dataset.image_size=8 dataset.train_samples=60 dataset.val_samples=20"
TINY = f"{DATA} model.width=8 model.blocks=2 epochs=3 optimizer.lr=0.03"
LARGER = f"{DATA} dataset.image_size=32 dataset.train_samples=32 model.width=8"
PHOTOS = f"{CPU} dataset=folder dataset.image_size=12 model.width=8 model.blocks=1"
AUGMENTED = "dataset.augment.crop=padded dataset.augment.padding=1 dataset.augment.flip=true"
MINE = "--config-dir PROJECT"
OWN_NAMES = f"{MINE} model=perceptron dataset=bright_rows"
OWN = f"{OWN_NAMES} batch_size=16 workers=0 optimizer=averaging device=board epochs=4 ema.decay=0.5"
OVER_NAMES = f"{MINE} model=over_convnet dataset=over_mnist task=squared_error"
BARE = (
    f"{MINE} workers=0 amp=O0 model=bare dataset=bare optimizer=bare scheduler=bare sparse=bare device=bare "
    "++dataset.root=photos/unsplit ++dataset.image_size=12 ++model.width=24 ++model.blocks=1 batch_size=16 epochs=5"
)
TEACHER = f"{TINY} model.width=16 model.blocks=1"


def on_photos(folder, line, stop_at, since=1):
    root = f"dataset.root=photos/{folder}"
    return Case(f"{PHOTOS} {root} {line}", stop_at, since, root, root)


RUNS = {
    # The default width would take megabytes. The sweep "models" has it.
    "defaults": Case(f"{CPU} model.width=8 limit_train_batches=2 limit_val_batches=1", 7),
    "none": Case(
        f"{TINY} {AUGMENTED} optimizer=adam optimizer.lr=0.003 ema.decay=0.8 dataset.val_fraction=0.2 "
        "label_smoothing=0.1 scheduler.warmup_epochs=1",
        4,
    ),
    "width": Case(f"{TINY} sparse=width model.width=32 model.blocks=1 epochs=5 ema.decay=0.8", 6),
    "depth": Case(f"{TINY} sparse=depth model.blocks=4 epochs=5 optimizer=adamw optimizer.lr=0.003", 6),
    "resolution": Case(f"{LARGER} model.blocks=1 sparse=resolution optimizer=muon scheduler=wsd", 3, since=2),
    "default_compound": Case(f"{LARGER} model.width=16 sparse=compound", 3),
    "compound": Case(
        f"{TINY} sparse=compound sparse.epochs_each_stage=[1,1,-1] sparse.image_sizes=[4,6,8] model.blocks=4 "
        "sparse.batch_sizes=[20,16,16] sparse.lr_scales=[0.5,1,1] sparse.cohort_lr=true accumulate=2",
        5,
    ),
    "prune": Case(
        f"{TINY} sparse=prune sparse.sparsity=0.6 dataset.augment.mixup=0.2 clip_grad_norm=1 ema.decay=0.8", 6
    ),
    "rigl": Case(f"{TINY} sparse=rigl sparse.sparsity=0.6 sparse.every=2", 5, since=2),
    "lottery": Case(
        f"{TINY} sparse=lottery sparse.rounds=2 sparse.rewind_step=2 sparse.random_rounds=[1] epochs=1 model.blocks=1",
        6,
    ),
    "channels": Case(
        f"{CPU} batch_size=16 epochs=4 weights=teacher sparse=channels sparse.cuts=2 task=distillation "
        "task.teacher=teacher",
        3,
        since=2,
        to_resume="task.teacher=teacher",
    ),
    "freeze": Case(
        f"{CPU} batch_size=16 epochs=3 weights=teacher freeze=[stem] optimizer=adamw task.class_weights=balanced "
        "optimizer.param_groups=[{match:head,lr_scale:10}]",
        6,
        since=2,
    ),
    "O2": Case(
        f"{TINY} amp=O2 amp.dtype=float16 sparse=width sparse.epochs_each_stage=[2,-1] model.blocks=1 ema.decay=0.8", 6
    ),
    # Its best epoch is behind it when it is stopped, and its patience runs out after that.
    "early_stopping": Case(
        f"{TINY} model.blocks=1 epochs=12 scheduler=step scheduler.step_size=2 "
        "scheduler.gamma=8 objective=val_loss early_stopping.patience=2",
        18,
        since=2,
    ),
    "recipe": Case(f"recipe=cifar10_quick {LARGER} model.width=4", 5, since=2),
    "own_classes": Case(f"{OWN} sparse=half_then_whole scheduler=falling amp=O0", 4, 1, MINE, OWN_NAMES),
    "own_precision": Case(f"{OWN} scheduler=exponential amp=scaled_fp32", 4, 1, MINE, OWN_NAMES),
    "over_built_in": Case(
        f"{OVER_NAMES} {CPU} batch_size=16 epochs=4 optimizer=over_sgd sparse=over_width", 4, 2, MINE, OVER_NAMES
    ),
    "only_kinds": Case(BARE, 4, 1, f"{MINE} dataset.root=photos/unsplit", "dataset.root=photos/unsplit"),
    "split": on_photos("split", "batch_size=16 epochs=3", 4),
    "unsplit": on_photos("unsplit", "batch_size=16 epochs=3 seed=3 sparse=prune sparse.sparsity=0.5", 7),
    "table": on_photos("table", "dataset.train_labels=photos/table/kinds.csv", 3, since=2),
}
# Each is stopped with a job that has not begun.
SWEEPS = {
    "seeds": Case(f"-m {TINY} model.blocks=1 epochs=2 seed=0,1,2", 8 + 6),
    "photos": Case(f"-m {PHOTOS} dataset.root=photos/unsplit seed=0,1", 2),
    "growth": Case(f"-m {LARGER} model.width=16 sparse=depth,width,compound,prune", 1),
    "newer_strategies": Case(f"-m {LARGER} model.blocks=1 sparse=none,resolution,rigl,channels", 1, since=2),
    "optimizers": Case(f"-m {DATA} model.width=8 model.blocks=1 epochs=2 optimizer=sgd,adamw,muon", 1, since=2),
    "models": Case(f"-m {DATA} dataset.channels=1 dataset.image_size=4 epochs=1 model=mlp_bn,convnet", 1),
    "recipe": Case(f"-m recipe=cifar10_quick {LARGER} model.width=4 seed=0,1", 1, since=2),
    "only_kinds": Case(f"-m {BARE} seed=0,1", 1),
}
EXPORTS = {
    1: {"prune": "[safetensors,compact,onnx]", "width": "[safetensors]", "unsplit": "[safetensors]"},
    2: {"unsplit": "[safetensors,compact,onnx,onnx_int8,torch_export]", "width": "[safetensors]"},
}


def write_photos(folder):
    """The classes sort differently as text and as numbers. Each has files that look different as seen and as stored."""
    random, rows = np.random.default_rng(0), ["file,kind"]

    def write(place, name, number, colour):
        place.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 4, (7, 9, 3), dtype=np.uint8).repeat(2, 0).repeat(2, 1) * 40
        pixels[..., colour] += 100
        image, exif = Image.fromarray(pixels), Image.Exif()
        path = place / f"{name}_{number}.{'jpg' if number % 4 == 3 else 'png'}"
        if number % 4 == 1:
            image.putalpha(Image.fromarray(pixels[..., 0]))
        elif number % 4 == 2:
            image = Image.fromarray(pixels[..., colour].astype(np.uint16) * 16)  # 12 bits in 16
        elif number % 4 == 3:
            exif[ExifTags.Base.Orientation] = 6
        image.save(path, exif=exif)
        return path

    for colour, name in enumerate(("1", "2", "10")):
        for number in range(16):
            write(folder / "split" / ("train" if number < 12 else "val") / name, name, number, colour)
            write(folder / "unsplit" / name, name, number, colour)
        rows += [f"{write(folder / 'table' / 'images', name, number, colour).name},{name}" for number in range(10)]
    (folder / "table" / "kinds.csv").write_text("\n".join(rows) + "\n")


def run(line, stop_at=None):
    """Runs the release's command line. It gets SIGTERM during the `stop_at`th step."""
    from runner.cli import main
    from runner.training.live import LiveStage
    from tests.released import kit

    train_step, steps = LiveStage.train_step, 0

    def counting(stage, batch, lr_factor, *rest):
        nonlocal steps
        steps += lr_factor > 0  # channels are scored by steps at a rate of zero
        if steps == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return train_step(stage, batch, lr_factor, *rest)

    # Pictures would be most of the archive, and nothing reads them back.
    with mock.patch.object(LiveStage, "train_step", counting), mock.patch("runner.reporting.run.RunReporter._draw"):
        code = main(kit.arguments(line))
    if code != (0 if stop_at is None else 130):
        sys.exit(f"Exit status {code} from {line}")


def write_runs(version, scratch):
    from tests.released import kit

    if version >= 2:
        run(f"{TEACHER} hydra.run.dir=teacher")
    runs = {}
    for name, case in RUNS.items():
        if case.since > version:
            continue
        unbroken, scored = scratch / name, scratch / f"{name}_scored"
        run(f"{case.line} hydra.run.dir={unbroken}")
        run(f"{case.line} hydra.run.dir=runs/{name}", case.stop_at)
        run(f"{case.to_score} mode=eval weights=runs/{name}/checkpoint.pth.tar {CPU} hydra.run.dir={scored}")
        runs[name] = {
            "arguments": case.line,
            "to_resume": case.to_resume,
            "to_score": case.to_score,
            "stopped_at": case.stop_at,
            "course": kit.course_of(unbroken),
            "score": kit.score_of(scored),
        }
        if name == "early_stopping":
            runs[name]["best_epoch"] = kit.summary_of(unbroken)["best_epoch"]
    return runs


def write_sweeps(version, scratch):
    from tests.released import kit

    sweeps = {}
    for name, case in SWEEPS.items():
        if case.since <= version:
            unbroken = scratch / f"{name}_swept"
            run(f"{case.line} hydra.sweep.dir={unbroken}")
            run(f"{case.line} hydra.sweep.dir=sweeps/{name}", case.stop_at)
            jobs = {job.name: kit.course_of(job) for job in sorted(unbroken.glob("0*"))}
            sweeps[name] = {"arguments": case.line, "jobs": jobs}
    return sweeps


def write_exports(version, scratch):
    """Only the model's files are stored, as a user ships them."""
    import runner
    from tests.released import kit

    exports = {}
    for name, formats in EXPORTS[version].items():
        folder, shipped = scratch / f"{name}_exported", Path("exports", name)
        run(f"mode=export weights=runs/{name}/checkpoint.pth.tar export.formats={formats} hydra.run.dir={folder}")
        shipped.mkdir(parents=True)
        exports[name] = {"files": sorted(Path(shutil.copy(path, shipped)).name for path in folder.glob("model.*"))}
        if version >= 2 and name == "unsplit":
            labelled = scratch / "labelled"
            run(f"mode=predict weights={shipped} inputs=photos/split/val {CPU} hydra.run.dir={labelled}")
            exports[name] |= {
                "val_acc1": {row["file"]: row["val_acc1"] for row in kit.summary_of(folder)["exports"]},
                "predictions": kit.predictions_of(labelled),
                "logits": runner.load_model(shipped)(kit.probe(12)).flatten().tolist(),
            }
    return exports


def write_wrappers(version, scratch):
    from runner.sparse import growth_state
    from tests.released import kit, own_trainers
    from tests.released.own_loop import SAVED_AT, STEPS, train, wrapped

    stored, records = Path("wrappers"), {}
    stored.mkdir()
    for kind in ("width", "depth"):
        model, optimizer = wrapped(kind)
        records[kind] = train(model, optimizer, range(SAVED_AT))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, stored / f"{kind}.pt")
        safetensors.torch.save_file(model.state_dict(), stored / f"{kind}.safetensors")
        (stored / f"{kind}.json").write_text(json.dumps(growth_state(model)))
        records[kind] += train(model, optimizer, range(SAVED_AT, STEPS))
    for name, fit in own_trainers.TRAINERS.items() if version >= 2 else ():
        fit(stored / name, own_trainers.SAVED_AFTER)
        records[name] = kit.norm(fit(scratch / name, own_trainers.EPOCHS).state_dict())
    return records


def anonymise(stored, places):
    """Puts a neutral name for each of this machine's paths, and fails if one is left."""

    def neutral(value):
        if isinstance(value, dict):
            return {key: neutral(item) for key, item in value.items()}
        if isinstance(value, list):
            return [neutral(item) for item in value]
        for place, name in places.items() if isinstance(value, str) else ():
            value = value.replace(place, name)
        return value

    def telling(path):
        return [place for place in places if place.encode() in path.read_bytes()]

    for path in sorted(path for path in stored.rglob("*") if path.is_file()):
        # Nothing reads these back, and the last is a pickle that holds paths.
        if path.name in ("confusion.png", "results.png", "training_args.bin"):
            path.unlink()
            continue
        if telling(path) and path.name.endswith(".pth.tar"):
            content, buffer = torch.load(path, weights_only=True), io.BytesIO()
            torch.save(content | {key: neutral(content[key]) for key in ("config", "overrides")}, buffer)
            path.write_bytes(buffer.getvalue())
        elif telling(path) and path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                metadata = neutral(file.metadata())
            path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))
        elif telling(path) and "tfevents" not in path.name:
            path.write_text(neutral(path.read_text(encoding="utf-8")), encoding="utf-8")
        if left := telling(path):
            sys.exit(f"{path} still names {left}")


def pack(stored, archive):
    def ownerless(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(stored.iterdir()):
            tar.add(path, path.name, filter=ownerless)


def write_json(path, content):
    """A list takes one line."""
    text = re.sub(
        r"\[[^][{}]*\n[^][{}]*\]", lambda found: json.dumps(json.loads(found[0])), json.dumps(content, indent=1)
    )
    path.write_text(text + "\n", encoding="utf-8")


def import_release(commit, folder):
    """From here on `runner` is the release's, and `tests` is this checkout's."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    shutil.rmtree(folder / "tests")
    sys.path[:0] = [str(folder), str(ROOT)]
    if not Path(importlib.import_module("runner").__file__).is_relative_to(folder):
        sys.exit("Another runner than the release's was imported.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", type=int, choices=COMMITS)
    version = parser.parse_args().format
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)

    # TensorBoard puts the machine's name into its files' names.
    with tempfile.TemporaryDirectory() as temporary, mock.patch("socket.gethostname", return_value="host"):
        scratch = Path(temporary).resolve()
        stored = scratch / "stored"
        os.environ["RUNNER_CACHE_DIR"] = str(scratch / "cache")
        import_release(COMMITS[version], scratch / "release")
        from tests.released import kit

        write_photos(stored / "photos")
        writers = {"runs": write_runs, "sweeps": write_sweeps, "exports": write_exports, "wrappers": write_wrappers}
        with contextlib.chdir(stored):
            records = {name: write(version, scratch) for name, write in writers.items()}
        places = {sys.executable: "python", sys.prefix: "/gone/venv", kit.PROJECT: kit.GONE_PROJECT, stored: kit.GONE}
        places |= {scratch: "/gone", ROOT: "/gone/checkout"}
        anonymise(stored, {str(place): name for place, name in places.items()})
        kit.FORMATS[version].mkdir(exist_ok=True)
        pack(stored, kit.FORMATS[version] / "files.tar.xz")
    for name, content in records.items():
        write_json(kit.FORMATS[version] / f"{name}.json", content)


if __name__ == "__main__":
    main()
