"""The main loop of a worker process: read a pickled call from stdin, and write its outcome."""

import os
import pickle
import signal
import sys
import threading
import time
from typing import Any

from PIL import Image

from foveate.core.errors import FoveateError
from foveate.media.limits import MAX_PIXELS

_PARENT_POLL_SECONDS = 0.25
_ALARM_MARGIN_SECONDS = 10


def main() -> None:
    # The parent decides when a task stops. A signal to its process group must not fail a task
    # during a graceful shutdown.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Native decoders print to stdout, so the replies use a private descriptor.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threading.Thread(target=_exit_with_parent, args=(int(sys.argv[1]),), daemon=True).start()
    # Pillow limits AVIF to half of this value, which by default rejects a 48-megapixel photo.
    Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS
    outcome: Any = "ready"
    while True:
        pickle.dump(outcome, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del outcome  # An idle worker retains no file content.
        try:
            outcome = _execute_call(*pickle.load(sys.stdin.buffer))
        except EOFError:
            os._exit(0)


def _execute_call(function: Any, arguments: tuple[Any, ...], timeout_seconds: float) -> Any:
    """Return the value and the error, of which one is None."""
    # Native code that holds the GIL blocks `_exit_with_parent`, but not a fatal signal.
    set_alarm = getattr(signal, "alarm", lambda seconds: 0)
    set_alarm(int(min(timeout_seconds, 2**30)) + _ALARM_MARGIN_SECONDS)
    try:
        return function(*arguments), None
    except FoveateError as error:
        return None, error
    finally:
        set_alarm(0)


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid or os.name == "nt":
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main()
