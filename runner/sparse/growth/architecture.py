"""Stored models, pickled whole in mid-growth, may refer to their absent blocks by this path."""

from runner.sparse.structure.architecture import AbsentBlock  # noqa: F401
