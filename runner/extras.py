"""The message for an optional package that is not installed."""

from importlib.util import find_spec

from runner.errors import UserError


def install_command(extra: str) -> str:
    return f"In the checkout, run: pip install '.[{extra}]'"


def require_extra(extra: str, wanted_by: str, module: str | None = None) -> None:
    """`module` is the one to look for, where it is not named as the extra is."""
    if find_spec(module or extra) is None:
        raise UserError(f"{wanted_by} needs the {extra} extra. {install_command(extra)}")
