"""The typed schema and the checks that need no model. Nothing here imports torch."""
