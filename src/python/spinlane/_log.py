"""The thread that passes the engine's records to the logger "spinlane", as they happen."""

import functools
import logging
import sys
import threading
import traceback

from ._native import next_record

_logger = logging.getLogger("spinlane")
# For a program that has set no handler up. Python's own last resort leaves the time out.
_plain = logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s")


def start() -> None:
    threading.Thread(target=_run, name="spinlane-log", daemon=True).start()


@functools.cache
def show() -> None:
    """Sends all records to standard error, for a launched program that knows nothing of them."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("spinlane[%(process)d] %(levelname)s: %(message)s"))
    _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
    _logger.propagate = False


def _run() -> None:
    while True:
        line = next_record()
        try:
            if line and _logger.isEnabledFor(line[0]):
                _emit(*line)
        except Exception:
            traceback.print_exc()


def _emit(level: int, text: str, time: float) -> None:
    record = _logger.makeRecord(_logger.name, level, __file__, 0, text, (), None)
    record.relativeCreated += (time - record.created) * 1000
    record.created, record.msecs = time, time % 1 * 1000 // 1
    if _logger.hasHandlers() or _logger.filters or not logging.lastResort:
        _logger.handle(record)
    elif level >= logging.lastResort.level:
        print(_plain.format(record), file=sys.stderr, flush=True)
