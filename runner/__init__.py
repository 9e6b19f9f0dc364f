"""Train networks more cheaply: grow them, prune them, in mixed precision, on any device."""

__version__ = "0.1.0"
