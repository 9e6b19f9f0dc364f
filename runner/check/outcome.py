"""How a check ends. It returns a message and its figures, or raises one of these."""

from typing import Any

Figures = dict[str, Any]
Passed = tuple[str, Figures]


class CheckError(Exception):
    status = "failed"

    def __init__(self, message: str, figures: Figures | None = None) -> None:
        super().__init__(message)
        self.figures = figures or {}


class NotApplicableError(CheckError):
    status = "skipped"
