"""Builds options classes from plain values, refusing what their annotations do not allow.

OmegaConf's structured configs cannot express choices, limits or a group with several shapes.
"""

import dataclasses
import math
import types
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from runner.errors import UserError, suggest

Options = TypeVar("Options")
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


class _MismatchError(Exception):
    pass


@cache
def field_types(options_class: Any) -> dict[str, Any]:
    return get_type_hints(options_class, include_extras=True)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def build(options_class: type[Options], values: Mapping[str, Any], prefix: str = "") -> Options:
    return options_class(**convert_fields(options_class, values, prefix))


def convert_fields(options_class: Any, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    known = field_types(options_class)
    for key in values:
        if key not in known:
            choices = [prefix + name for name in known if name != "kind"]
            raise UserError(f"There is no setting {prefix}{key}. {suggest(f'{prefix}{key}', choices)}".strip())
    return {key: _checked(known[key], value, prefix + key) for key, value in values.items()}


def shown(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(shown, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _checked(annotation: Any, value: Any, key: str) -> Any:
    try:
        return _convert(annotation, value, key)
    except _MismatchError:
        message = f"{key}={shown(value)} is not valid: it must be {_describe(annotation)}."
        words = [str(word) for option in alternatives(annotation) for word in _literals(option)]
        nearest = suggest(value, words).partition("Choices:")[0] if isinstance(value, str) else ""
        raise UserError(f"{message} {nearest}".strip()) from None


def _literals(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _convert(annotation: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if len(alternatives(annotation)) > 1:
        for option in arguments:
            try:
                return _convert(option, value, key)
            except _MismatchError:
                continue
    elif origin is Annotated:
        converted = _convert(arguments[0], value, key)
        if all(bounds.admits(converted) for bounds in arguments[1:]):
            return converted
    elif origin is Literal:
        if any(type(value) is type(choice) and value == choice for choice in arguments):
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple):
            item_types = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
            if len(item_types) == len(value):
                return tuple(_convert(item_type, item, key) for item_type, item in zip(item_types, value, strict=True))
    elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        if isinstance(value, Mapping):
            return build(annotation, value, f"{key}.")
    elif annotation is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif annotation is int and type(value) is float:
        if value.is_integer():  # 5e4 steps
            return int(value)
    elif type(value) is annotation:
        return value
    raise _MismatchError


def _describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if len(alternatives(annotation)) > 1:
        return ", or ".join(map(_describe, arguments))
    if origin is Annotated:
        return f"{_describe(arguments[0])} {' and '.join(map(str, arguments[1:]))}".replace("r at ", "r, at ", 1)
    if origin is Literal:
        return shown(arguments[0]) if len(arguments) == 1 else f"one of {', '.join(map(shown, arguments))}"
    if origin is tuple:
        count = "" if arguments[-1] is Ellipsis else f" of {len(arguments)}"
        return f"a list{count} in brackets (each {_describe(arguments[0])})"
    return _DESCRIPTIONS.get(annotation, "a section of settings")
