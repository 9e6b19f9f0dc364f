"""Mends a command line as people type it into one that Hydra's grammar accepts."""

import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.config.groups import GROUPS
from runner.config.schema import Config
from runner.errors import UserError, suggest
from runner.utils.typed import field_types

_PATH_KEYS = (
    *("resume", "weights", "config_dir", "dataset.root", "dataset.val_labels"),
    *("inputs", "task.teacher", "dataset.train_labels", "dataset.name", "hydra.run.dir", "hydra.sweep.dir"),
)
_VALUE_FLAGS = ("--cfg", "-c", "--package", "-p", "--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd")
_PLAIN_FLAGS = (
    *("--multirun", "-m", "--run", "-r", "--resolve", "--help", "-h", "--hydra-help"),
    *("--info", "-i", "--shell-completion", "-sc", "--version"),
)
_WITHOUT = {"sparse": "sparse=none", "scheduler": "scheduler=constant", "amp": "amp=O0", "logger": "logger=none"}
_PLAIN_TEXT = re.compile(r"[A-Za-z/.][\w/.-]*", re.ASCII)


def quote(value: str) -> str:
    """`value` as one string in Hydra's override grammar."""
    if _PLAIN_TEXT.fullmatch(value) and "/" in value:
        return value
    # Backslashes are special only where they run into a quote.
    escaped = re.sub(r'(\\*)("|$)', lambda match: 2 * match[1] + ('\\"' if match[2] else ""), value)
    return f'"{escaped}"'


def quote_literal(path: str) -> str:
    """For a path that the user did not type, in which `${` must not start an interpolation."""
    return quote(path.replace("${", r"\${"))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: list[str], key: str) -> str | None:
    """The last value given to `key`, unquoted."""
    for override in reversed(overrides):
        if key_of(override) == key:
            parsed = OverridesParser.create().parse_override(override)
            value = override.partition("=")[2] if parsed.is_sweep_override() else parsed.value()
            return None if value is None else str(value)
    return None


def flag_value(flags: list[str], *names: str) -> str | None:
    return next((flags[at + 1] for at, flag in enumerate(flags[:-1]) if flag in names), None)


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags with their values, and the overrides, whatever order they came in."""
    flags: list[str] = []
    overrides: list[str] = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if overrides and _is_unfinished(overrides[-1]) and "=" not in argument and argument not in _PLAIN_FLAGS:
            overrides[-1] += argument  # a list that the shell split at its spaces
        elif argument.startswith("-"):
            flags += _take_flag(argument, remaining)
        elif "=" in argument or argument.startswith("~"):
            overrides.append(argument)
        else:
            raise UserError(f"{argument!r} is not of the form key=value. Put quotes around a value that has spaces.")
    sweeping = "-m" in flags or "--multirun" in flags
    for override in overrides:
        if override.startswith("~") and key_of(override) in field_types(Config) and key_of(override) not in GROUPS:
            raise UserError(f"{key_of(override)} cannot be removed. Give it a value, or null to leave it unset.")
        if (override.endswith("=null") or override.startswith("~")) and key_of(override) in GROUPS:
            cure = _WITHOUT.get(key_of(override), "one of the options that --help lists")
            raise UserError(f"{override} chooses nothing. Use {cure}.")
    overrides = [override for override in overrides if override != "recipe=null"]
    return flags, [_mend(override, sweeping) for override in overrides]


def _take_flag(argument: str, remaining: list[str]) -> list[str]:
    flag, equals, value = argument.partition("=")
    if flag in _VALUE_FLAGS:
        if not equals and not remaining:
            raise UserError(f"{flag} needs a value.")
        value = value if equals else remaining.pop(0)
        return [flag, str(Path(value).expanduser().absolute()) if flag in ("--config-dir", "-cd") else value]
    if flag in ("--info", "-i"):
        return [flag, value or (remaining.pop(0) if remaining and "=" not in remaining[0] else "all")]
    if flag in _PLAIN_FLAGS:
        return [flag]
    nearest = suggest(flag, _PLAIN_FLAGS + _VALUE_FLAGS) if flag.startswith(("--m", "--conf", "--he")) else ""
    raise UserError(f"There is no flag {flag}. {nearest or 'Settings are written key=value, as in epochs=10.'}")


def _is_unfinished(override: str) -> bool:
    return key_of(override) not in _PATH_KEYS and (override.count("[") > override.count("]") or override.endswith(","))


def _mend(override: str, sweeping: bool) -> str:
    key, equals, value = override.partition("=")
    if key_of(override) in _PATH_KEYS and value not in ("", "null") and value[0] not in "'\"":
        several = sweeping and not key.startswith("hydra.") and not Path(value).expanduser().exists()
        return f"{key}={','.join(_quote_path(path) for path in (value.split(',') if several else [value]))}"
    candidates = [override]
    if equals and not value.startswith(("[", "{", "'", '"')):
        candidates.append(f"{key}={quote(value)}")
    for candidate in candidates:
        try:
            OverridesParser.create().parse_override(candidate)
        except HydraException:
            continue
        return candidate
    raise UserError(
        f"Cannot read {override!r}. Write key=value, and a list as 'key=[1,2,3]' with the quotes. An item with a sign "
        """in it needs its own, as in 'key=["*","!fc"]'."""
    )


def _quote_path(path: str) -> str:
    return quote(str(Path(path).expanduser()) if path.startswith("~") else path)
