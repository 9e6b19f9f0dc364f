"""Log messages on the console, above the progress bar."""

import logging
import sys
import threading

from tqdm import tqdm


class Bar(tqdm):
    """A tqdm bar with no monitor thread and no lock between processes, so that nothing outlives a run."""

    monitor_interval = 0


Bar.set_lock(threading.RLock())


class ConsoleHandler(logging.Handler):
    """Writes to the current sys.stdout, and warnings and errors to sys.stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            text = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
            with Bar.external_write_mode(file=stream):
                stream.write(text + "\n")
                stream.flush()
        except OSError:
            pass  # a closed pipe or a lost terminal must not end the run, and train.log still has the message
        except Exception:
            self.handleError(record)
