"""The process in which the checks run. It appends its news to a file, a line of JSON each."""

import faulthandler
import gc
import json
import os
import pkgutil
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from runner.check.catalog import Check
from runner.check.outcome import CheckError, Figures
from runner.check.session import Hardware, Session
from runner.errors import UserError
from runner.hardware.startup import prepare_process

NEWS = "news"
STEPPED_DOWN = 75  # the exit code of a worker that leaves the remaining checks to a new one
_STACK_SHARE = 0.9  # of the silence allowed: a worker then prints where it hangs


@dataclass(frozen=True)
class Order:
    values: dict[str, Any]  # the user's config
    checks: dict[str, Check]
    hardware: Hardware | None  # once an earlier worker has found it out
    silence_seconds: float


def main(order: Order, folder: Path) -> NoReturn:
    faulthandler.enable(all_threads=False)

    def tell(**news: Any) -> None:
        faulthandler.dump_traceback_later(_STACK_SHARE * order.silence_seconds)
        with (folder / NEWS).open("a", encoding="utf-8") as file:
            print(json.dumps(news), file=file)

    tell()
    prepare_process([order.values["device"].get("kind"), "cpu"])
    session = Session(order.values, folder, tell, order.hardware)
    for number, (name, check) in enumerate(order.checks.items()):
        if check.needs_free_cards and number and session.hardware.kind != "cpu" and session.hardware.cards > 1:
            break
        result = run_one(session, name, check)
        is_in_doubt = result["status"] == "failed" and name != "versions"
        tell(result=result, output_size=os.fstat(sys.stdout.fileno()).st_size, is_probing=is_in_doubt)
        if is_in_doubt and (name == "device" or not _still_works(session)):
            break
        tell(is_probing=False)
    os._exit(STEPPED_DOWN)  # a broken back end may hang in an orderly exit


def run_one(session: Session, name: str, check: Check) -> Figures:
    start = time.perf_counter()
    try:
        message, figures = pkgutil.resolve_name(check.function)(session, *check.arguments)
        status = "passed"
    except CheckError as error:
        status, message, figures = error.status, str(error), error.figures
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        message = cause if isinstance(error, UserError) else f"{type(error).__name__}: {cause}"
        status, figures = "failed", {"traceback": traceback.format_exc()}
    gc.collect()  # an error's frames may hold a model on the card
    gc.freeze()  # or each later collection would walk all of torch
    return {"name": name, "status": status, "message": message, "seconds": time.perf_counter() - start, **figures}


def _still_works(session: Session) -> bool:
    """After some errors a card refuses all further work from the same process."""
    return run_one(session, "", Check(f"{__package__}.device:check_arithmetic"))["status"] == "passed"
