"""Writes tests/released/format_1 with the code of release 0.1.0.

    git worktree add RELEASE b9ef5c3
    python scripts/make_released_fixtures.py RELEASE

Run it only to add a case. What the release wrote does not change, so a failing test is never cured here.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import re
import shutil
import signal
import sys
import tarfile
import tempfile
import typing
from pathlib import Path
from unittest import mock

import torch
import yaml

ROOT = Path(__file__).resolve().parents[1]

COMMON = "batch_size=16 workers=0"
# Four steps an epoch, the last of them short.
TINY = (
    f"{COMMON} dataset=synthetic dataset.image_size=8 dataset.train_samples=60 dataset.val_samples=20 "
    "model.width=8 model.blocks=2 epochs=3 device=cpu amp=O0 optimizer.lr=0.03"
)
OWN = (
    f"{COMMON} model=perceptron dataset=bright_rows optimizer=averaging device=board epochs=4 "
    "sparse=half_then_whole ema.decay=0.5"
)
AUGMENTED = "dataset.augment.crop=padded dataset.augment.padding=1 dataset.augment.flip=true"

# The arguments, and the step at which a copy of the run is stopped and stored.
RUNS = {
    "none": (
        f"{TINY} {AUGMENTED} optimizer=adam optimizer.lr=0.003 ema.decay=0.8 dataset.val_fraction=0.2 "
        "label_smoothing=0.1 scheduler.warmup_epochs=1",
        4,
    ),
    "width": (f"{TINY} sparse=width model.width=32 model.blocks=1 epochs=5 ema.decay=0.8", 6),
    "depth": (f"{TINY} sparse=depth model.blocks=4 epochs=5 optimizer=adamw optimizer.lr=0.003", 6),
    "compound": (
        f"{TINY} sparse=compound sparse.epochs_each_stage=[1,1,-1] sparse.image_sizes=[4,6,8] model.blocks=4 "
        "sparse.batch_sizes=[20,16,16] sparse.lr_scales=[0.5,1,1] sparse.cohort_lr=true accumulate=2",
        5,
    ),
    "prune": (f"{TINY} sparse=prune sparse.sparsity=0.6 dataset.augment.mixup=0.2 clip_grad_norm=1 ema.decay=0.8", 6),
    "lottery": (
        f"{TINY} sparse=lottery sparse.rounds=2 sparse.rewind_step=2 sparse.random_rounds=[1] epochs=1 model.blocks=1",
        6,
    ),
    "O2": (f"{TINY} amp=O2 amp.dtype=float16 sparse=width sparse.epochs_each_stage=[2,-1] model.blocks=1", 6),
    "own_classes": (f"{OWN} scheduler=falling amp=O0", 4),
    "own_precision": (f"{OWN} scheduler=exponential sparse=none amp=scaled_fp32", None),
    "width_by_epochs": (
        f"{TINY} sparse=width sparse.epochs_each_stage=[1,1,-1] optimizer=adam optimizer.lr=0.003",
        None,
    ),
    "depth_by_epochs": (f"{TINY} sparse=depth sparse.epochs_each_stage=[1,1,-1] model.blocks=4", None),
}
SWEEP = f"-m {TINY} model.blocks=1 epochs=2 seed=0,1,2"
SWEEP_STOP = 8 + 6  # in the second job
EXPORTS = {"prune": "[safetensors,compact,onnx]", "width": "[safetensors]"}


def run(arguments, stop_at=None):
    """Runs the release's command line. It gets SIGTERM during the `stop_at`th step."""
    from runner.cli import main
    from runner.training.live import LiveStage

    train_step, steps = LiveStage.train_step, 0

    def counting(*args):
        nonlocal steps
        steps += 1
        if steps == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return train_step(*args)

    # Pictures would be most of the archive, and nothing reads them back.
    with mock.patch.object(LiveStage, "train_step", counting), mock.patch("runner.reporting.run.RunReporter._draw"):
        code = main(list(map(str, arguments)))
    if code != (0 if stop_at is None else 130):
        sys.exit(f"Exit status {code} from {arguments}")


def write_runs(stored, scratch):
    from tests.released import kit

    runs = {}
    for name, (line, stop_at) in RUNS.items():
        project = ["--config-dir", kit.PROJECT] if line.startswith(OWN) else []
        arguments, unbroken = [*project, *line.split()], scratch / name
        run([*arguments, f"hydra.run.dir={unbroken}"])
        runs[name] = {
            "arguments": line,
            "own_classes": bool(project),
            "stopped_at": stop_at,
            "course": kit.course_of(unbroken),
            "names": kit.names_in(unbroken),
            "columns": kit.columns_of(unbroken / "metrics.csv"),
        }
        if stop_at is not None:
            run([*arguments, f"hydra.run.dir={stored / name}"], stop_at)
            named = [*project, "model=perceptron", "dataset=bright_rows"] if project else []
            weights, scored = stored / name / "checkpoint.pth.tar", scratch / f"{name}_scored"
            run([*named, "mode=eval", f"weights={weights}", "device=cpu", "amp=O0", f"hydra.run.dir={scored}"])
            summary = kit.summary_of(scored)
            runs[name]["score"] = {key: summary[key] for key in ("val_loss", "val_samples", "params", "sparsity")}
    return runs


def write_sweep(stored, scratch):
    from tests.released import kit

    unbroken = scratch / "sweep"
    run([*SWEEP.split(), f"hydra.sweep.dir={unbroken}"])
    run([*SWEEP.split(), f"hydra.sweep.dir={stored}"], SWEEP_STOP)
    jobs = {job.name: kit.course_of(job) for job in sorted(unbroken.glob("0*"))}
    return {"jobs": jobs, "columns": kit.columns_of(unbroken / "results.csv")}


def write_exports(stored, scratch):
    for name, formats in EXPORTS.items():
        weights, folder = stored / "runs" / name / "checkpoint.pth.tar", scratch / f"{name}_exported"
        run(["mode=export", f"weights={weights}", f"export.formats={formats}", f"hydra.run.dir={folder}"])
        (stored / "exports" / name).mkdir(parents=True)
        for path in folder.glob("model.*"):
            shutil.copy(path, stored / "exports" / name)


def write_wrappers(stored):
    from runner.sparse import growth_state
    from tests.released.own_loop import SAVED_AT, STEPS, train, wrapped

    stored.mkdir()
    losses = {}
    for kind in ("width", "depth"):
        model, optimizer = wrapped(kind)
        losses[kind] = train(model, optimizer, range(SAVED_AT))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, stored / f"{kind}.pt")
        torch.save((model, optimizer), stored / f"{kind}_whole.pt")
        (stored / f"{kind}.json").write_text(json.dumps(growth_state(model)))
        losses[kind] += train(model, optimizer, range(SAVED_AT, STEPS))
    return losses


def interface(release):
    """The modules, the recipes, and each option's keys with their defaults and the words that they take."""
    from runner.config.load import option_classes
    from runner.config.schema import GROUPS, Config

    def composed(*overrides):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            run([*overrides, "--cfg", "job"])
        return yaml.safe_load(printed.getvalue())

    def stems(folder):
        return sorted(path.stem for path in (release / folder).glob("*.yaml"))

    options = {
        group: {name: flat(composed(f"{group}={name}")[group], f"{group}.") for name in stems(f"conf/{group}")}
        for group in GROUPS
    }
    words = dict(words_of(Config))
    for group in GROUPS:
        for cls in option_classes(group).values():
            for key, choices in words_of(cls, f"{group}."):
                words[key] = choices
    files = (path.relative_to(release).with_suffix("") for path in release.glob("runner/**/*.py"))
    return {
        "modules": sorted(".".join(path.parts).removesuffix(".__init__") for path in files if path.name != "__main__"),
        "recipes": stems("recipes"),
        "settings": flat({key: value for key, value in composed().items() if key not in GROUPS}),
        "options": options,
        "words": words,
    }


def flat(section, prefix=""):
    keys = {}
    for key, value in section.items():
        keys |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return keys


def words_of(options, prefix=""):
    for key, hint in typing.get_type_hints(options).items():
        if dataclasses.is_dataclass(hint):
            yield from words_of(hint, f"{prefix}{key}.")
        elif key != "kind" and typing.get_origin(hint) is typing.Literal:
            yield prefix + key, list(typing.get_args(hint))


def anonymise(stored, places):
    """Puts a neutral name for each of this machine's paths, and fails if one is left."""

    def neutral(value):
        if isinstance(value, dict):
            return {key: neutral(item) for key, item in value.items()}
        for place, name in places.items() if isinstance(value, str) else ():
            value = value.replace(place, name)
        return value

    def telling(path):
        return [place for place in places if place.encode() in path.read_bytes()]

    for path in sorted(path for path in stored.rglob("*") if path.is_file()):
        if path.suffix == ".png":
            path.unlink()
            continue
        if telling(path) and path.name.endswith(".pth.tar"):
            content, buffer = torch.load(path, weights_only=True), io.BytesIO()
            torch.save(content | {"config": neutral(content["config"])}, buffer)
            path.write_bytes(buffer.getvalue())
        elif telling(path):
            path.write_text(neutral(path.read_text(encoding="utf-8")), encoding="utf-8")
        if left := telling(path):
            sys.exit(f"{path} still names {left}")


def pack(stored, archive):
    def ownerless(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(stored.iterdir()):
            tar.add(path, path.name, filter=ownerless)


def write_json(path, content):
    """A list takes one line."""
    text = re.sub(
        r"\[[^][{}]*\n[^][{}]*\]", lambda found: json.dumps(json.loads(found[0])), json.dumps(content, indent=1)
    )
    path.write_text(text + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    release = parser.parse_args().release.resolve()
    if not (release / "runner" / "job.py").is_file():
        parser.error(f"{release} is not a checkout of release 0.1.0")
    sys.path[:0] = [str(release), str(ROOT)]
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)
    from tests.released.kit import FORMAT_1, PROJECT

    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        scratch = Path.cwd()
        stored = scratch / "stored"
        os.environ["RUNNER_CACHE_DIR"] = str(scratch / "cache")
        records = {
            "runs": write_runs(stored / "runs", scratch),
            "sweep": write_sweep(stored / "sweep", scratch),
            "wrappers": write_wrappers(stored / "wrappers"),
            "interface": interface(release),
        }
        write_exports(stored, scratch)
        places = {sys.executable: "python", sys.prefix: "/gone/venv", PROJECT: "/gone/project", scratch: "/gone"}
        places |= {release: "/gone/runner", ROOT: "/gone/checkout"}
        anonymise(stored, {str(place): name for place, name in places.items()})
        FORMAT_1.mkdir(exist_ok=True)
        pack(stored, FORMAT_1 / "files.tar.xz")
    for name, content in records.items():
        write_json(FORMAT_1 / f"{name}.json", content)


if __name__ == "__main__":
    main()
