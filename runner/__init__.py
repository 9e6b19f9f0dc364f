"""Train networks more cheaply: grow them, prune them, in mixed precision, on any device."""

import sys

from runner.moved import MovedModules

__version__ = "0.1.0"

sys.meta_path.insert(0, MovedModules())
