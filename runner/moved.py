"""Keeps the import paths of earlier releases working, for programs and for models that were pickled whole."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A package takes its modules along.
MOVED = {
    **{f"runner.{name}": f"runner.jobs.{name}" for name in ("job", "run_folder", "sweeps")},
    **{f"runner.weights.{name}": f"runner.compat.{name}" for name in ("imagenet_example", "links")},
    **{
        f"runner.sparse.growth.{name}": f"runner.sparse.structure.{name}"
        for name in ("architecture", "blocks", "coupling", "extents", "trace", "widths")
    },
    "runner.data.folders.files": "runner.data.folders.image_files",
    "runner.hardware.outputs": "runner.model_calls",
    "runner.modes.preparation": "runner.training.workbench",
    "runner.reporting.files": "runner.files",
    "runner.reporting.lottery": "runner.sparse.pruning.lottery_picture",
    "runner.reporting.records": "runner.reporting.figures",
    "runner.training.files": "runner.training.checkpoint_names",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if f"{name}.".startswith(f"{old}."):
                return ModuleSpec(name, self, loader_state=new + name.removeprefix(old))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
