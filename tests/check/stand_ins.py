"""Checks that need no torch, so that a worker starts at once."""

import os
import signal
import time

from runner import check
from runner.errors import UserError


def passes(session):
    return "fine", {"figure": float("nan")}


def cannot_open(session):
    raise UserError("No card. Plug one in.")


def aborts(session):
    print("the driver's last words")
    os.kill(os.getpid(), signal.SIGKILL)


def ruins_the_device(session):
    check._still_works = aborts
    raise RuntimeError("an illegal address")


def hangs(session):
    time.sleep(60)


def is_slow(session):
    for _ in range(8):
        time.sleep(0.5)
        session.send()
    return "at last", {}


def presses_ctrl_c(session):
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)
