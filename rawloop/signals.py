"""Turn a request to stop into a flag that the loop reads between steps."""

import os
import signal
from collections.abc import Callable
from types import FrameType


def watch_signals() -> Callable[[], bool]:
    """Catch SIGTERM and Ctrl-C, and return a function that says whether one came. A second Ctrl-C stops at once.

    Ranks get a signal at different moments, so pass the answer through `any_rank` before acting on it.
    """
    received: list[int] = []
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def remember(number: int, frame: FrameType | None) -> None:
        # A second SIGTERM is routine: a scheduler signals every process, then torchrun passes its own on.
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    signal.signal(signal.SIGTERM, remember)
    signal.signal(signal.SIGINT, remember)
    # Workers outlive a killed torchrun. Left alone they would train on unseen, and hold the run's folder.
    return lambda: bool(received) or (launcher is not None and os.getppid() != launcher)
