"""How users name parts of a model: by a module's name, such as `layer1`, or with wildcards, such as `*.bias`."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from runner.errors import UserError, suggest


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def is_frozen(name: str, patterns: Sequence[str]) -> bool:
    """The last pattern that matches decides, and one that starts with ! keeps training what it matches."""
    deciding = next((it for it in reversed(patterns) if matches(name, it.removeprefix("!"))), "!")
    return not deciding.startswith("!")


def require_matches(key: str, patterns: Iterable[str], names: Sequence[str], what: str) -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            hint = suggest(pattern, (name.removesuffix(".weight") for name in names))
            raise UserError(f"{key} names {pattern}, which matches no {what}. {hint}".strip())
