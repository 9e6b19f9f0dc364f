"""Builds options classes from plain values. pydantic checks each against its annotation; the wording is ours."""

import dataclasses
import types
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from runner.errors import UserError, suggest
from runner.utils.bounds import RESUMABLE

_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_LARGEST = {int: 10**12, float: 1e38}  # far above any use, and within what kernels and indices can hold
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@cache
def field_types(options_class: Any) -> dict[str, Any]:
    return {name: _unmarked(hint) for name, hint in get_type_hints(options_class, include_extras=True).items()}


def _unmarked(hint: Any) -> Any:
    if RESUMABLE not in (marks := getattr(hint, "__metadata__", ())):
        return hint
    return Annotated[hint.__origin__, *marks[:-1]] if marks[:-1] else hint.__origin__


def is_resumable(options: Any, key: str) -> bool:
    """Whether the setting, or a section that holds it, is marked so."""
    name, _, rest = key.partition(".")
    if not dataclasses.is_dataclass(options) or name not in vars(options):
        return False
    hint = get_type_hints(type(options), include_extras=True)[name]
    return RESUMABLE in getattr(hint, "__metadata__", ()) or is_resumable(getattr(options, name), rest)


def default_values(options_class: Any) -> dict[str, Any]:
    """Of the settings that have a default, as YAML would give them."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(options_class):
        if dataclasses.is_dataclass(field.default_factory):
            values[field.name] = default_values(field.default_factory)
        elif field.default is not dataclasses.MISSING:
            values[field.name] = list(field.default) if isinstance(field.default, tuple) else field.default
    return values


def filled(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with the defaults that they lack, at any depth."""
    sections = {key for key, value in values.items() if isinstance(value, dict) and isinstance(defaults.get(key), dict)}
    return {**defaults, **values, **{key: filled(values[key], defaults[key]) for key in sections}}


def convert_fields(options_class: Any, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    known = field_types(options_class)
    for key in values:
        if key not in known:
            choices = [prefix + name for name in known if name != "kind"]
            raise UserError(f"There is no setting {prefix}{key}. {suggest(f'{prefix}{key}', choices)}".strip())
    return {key: checked(known[key], value, prefix + key) for key, value in values.items()}


def checked(annotation: Any, value: Any, key: str) -> Any:
    """`value` as the annotation's type. Sections are opened here, so that an error names the very key."""
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and isinstance(value, Mapping):
        return annotation(**convert_fields(annotation, value, f"{key}."))
    if items is value and get_origin(annotation) is tuple and dataclasses.is_dataclass(get_args(annotation)[0]):
        return tuple(checked(get_args(annotation)[0], item, f"{key}.{at}") for at, item in enumerate(items))
    for item in items:
        if type(item) in _LARGEST and abs(item) > _LARGEST[type(item)]:
            raise UserError(
                f"{key}={shown(value)} is not valid: no setting takes such a number above {_LARGEST[type(item)]:.0e}."
            )
    try:
        # Left lenient, pydantic would take `true` for the number 1.
        return _adapter(annotation).validate_python(value, strict=any(isinstance(item, bool) for item in items))
    except ValidationError:
        options = (option for option in _alternatives(annotation) if get_origin(option) is Literal)
        words = [str(word) for option in options for word in get_args(option)]
        nearest = suggest(value, words).partition("Choices:")[0] if isinstance(value, str) else ""
        message = f"{key}={shown(value)} is not valid: it must be {_describe(annotation)}. {nearest}"
        raise UserError(message.strip()) from None


def shown(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(shown, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(
        annotation, config=None if dataclasses.is_dataclass(annotation) else ConfigDict(allow_inf_nan=False)
    )


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def _describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if len(_alternatives(annotation)) > 1:
        return ", or ".join(map(_describe, arguments))
    if origin is Annotated:
        limits = ((words, getattr(arguments[1], name)) for name, words in _LIMITS.items())
        bounds = " and ".join(f"{words} {limit}" for words, limit in limits if limit is not None)
        return f"{_describe(arguments[0])}{',' * bounds.startswith('at')} {bounds}"
    if origin is Literal:
        return shown(arguments[0]) if len(arguments) == 1 else f"one of {', '.join(map(shown, arguments))}"
    if origin is tuple:
        return f"a list in brackets (each {_describe(arguments[0])})"
    return _DESCRIPTIONS.get(annotation, "a section of settings")
