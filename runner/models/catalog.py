"""The built-in models by `kind`, for use outside a run."""

from runner.groups import GROUPS

MODELS = {kind: GROUPS["model"].builder(kind) for kind in GROUPS["model"].options}
