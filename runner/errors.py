"""The error that the command line shows as a message instead of a traceback."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class UserError(ValueError):
    """Bad input, or a condition the user can mend. The message names the cause and the cure."""


def suggest(given: object, choices: Iterable[str]) -> str:
    """A sentence naming the valid choice nearest to `given`, and all of them when they are few."""
    by_folded = {choice.casefold(): choice for choice in choices}
    wanted = str(given).casefold()
    nearest = difflib.get_close_matches(wanted, by_folded, n=1, cutoff=0.5)
    sentences = [f"Did you mean {by_folded[nearest[0]]}?"] if nearest else []
    if 0 < len(by_folded) <= 14:
        sentences.append(f"Choices: {', '.join(by_folded.values())}.")
    return " ".join(sentences)


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote inside a sentence, and with no full stop."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".: ") or type(error).__name__


def install_command(extra: str) -> str:
    return f"In the checkout, run: pip install '.[{extra}]'"


def require_extra(extra: str, wanted_by: str, module: str | None = None) -> None:
    """`module` is the one to look for, where it is not named as the extra is."""
    if find_spec(module or extra) is None:
        raise UserError(f"{wanted_by} needs the {extra} extra. {install_command(extra)}")
