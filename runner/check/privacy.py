"""Takes out of errors and output what should not go into a public bug report."""

import getpass
import os
import platform
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY|(^|_)(SK|AK|PASS|PAT)($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 6  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false
_COMMON_NAMES = ("", "root", "runner", "user", "localhost")  # they tell nothing, and messages use these words


def anonymous(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?<=://)[^/\s]+@", "<secret>@", text)
    places = {
        str(Path(entry).absolute()): "..." for entry in (*sys.path, "", sys.prefix, str(Path(__file__).parents[3]))
    }
    places |= {tempfile.gettempdir(): "<tmp>"}
    names = dict.fromkeys((platform.node(), platform.node().partition(".")[0]), "<host>")
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither
        places[str(Path.home())] = "~"
        names[getpass.getuser()] = "<user>"
    for place in sorted(places, key=len, reverse=True):
        if Path(place).name and not place.startswith("/usr"):  # the system's own, which cures refer to
            text = re.sub(rf"(?<![\w.~>]){re.escape(place)}(?![\w-])", places[place], text)
    for name, stand_in in names.items():
        if name not in _COMMON_NAMES:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text
