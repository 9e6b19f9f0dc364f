"""Imports a user's `_target_` and binds its YAML arguments."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hydra.errors import HydraException
from hydra.utils import instantiate

from runner.errors import UserError, first_line, suggest


@dataclass(frozen=True)
class UserClass:
    """A group's `_target_`, with the group's other keys as its arguments."""

    target: str
    arguments: dict[str, Any]
    optional: tuple[str, ...] = ()  # passed only if the class names them


def bind(group: str, user_class: UserClass, config_dir: str | None) -> partial[Any]:
    if config_dir is not None and config_dir not in sys.path:
        sys.path.append(config_dir)
    try:
        bound = instantiate({"_target_": user_class.target, **user_class.arguments}, _partial_=True, _convert_="all")
    except HydraException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise UserError(
            f"Cannot load {group}._target_={user_class.target}: {first_line(cause)}. "
            "Its module must be installed, or lie in the folder given with --config-dir."
        ) from error
    parameters = inspect.signature(bound.func).parameters
    for name in user_class.optional:
        if name not in parameters or (bound.keywords[name] == "auto" and _is_built_in(bound.func)):
            del bound.keywords[name]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in bound.keywords.keys() - parameters.keys():
            raise UserError(f"{user_class.target} takes no argument {name}. {suggest(name, parameters)}")
    return bound


def _is_built_in(target: Any) -> bool:
    """The runner's own classes take settled values, and never `auto`."""
    return getattr(target, "__module__", "").startswith("runner.")


def require_arguments(group: str, bound: partial[Any], supplied: Iterable[str] = (), positional: int = 0) -> None:
    """Refuses a class that would lack an argument after the runner has given its own."""
    try:
        inspect.signature(bound).bind(*[None] * positional, **dict.fromkeys(supplied))
    except TypeError as error:
        raise UserError(f"The {group} class cannot be built: {error}. Add it to the {group}'s YAML file.") from None


def accepted(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """The `offered` arguments that `function` names and that are not bound already."""
    wanted = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    return {name: value for name, value in offered.items() if name in wanted}
