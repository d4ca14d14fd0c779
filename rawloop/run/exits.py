"""How a recipe's process ends: one message for a mistake, and an exit status that says what happened."""

import atexit
import errno
import gc
import io
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rawloop.checkpoint.writer import abandon_writer, wait_for_save
from rawloop.distributed import rank_and_world
from rawloop.errors import UsageError, is_rank_zero, printable, say
from rawloop.folders import write_atomically

SECONDS_TO_LET_RANK_ZERO_SPEAK = 10
SECONDS_TO_LET_THREADS_END = 3
TOOL_THREAD = "rawloop tool"  # the name of a thread that runs a tool's call
tools_have_run = threading.Event()


@contextmanager
def clean_exit() -> Iterator[None]:
    """Around a recipe's `main`: print a user's mistake once, without a traceback, and leave the process group."""
    tools_have_run.clear()
    on_sigterm, status = signal.getsignal(signal.SIGTERM), 1
    try:
        with _short_messages():
            yield
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        if signal.getsignal(signal.SIGTERM) != on_sigterm:  # no loop is left to act on a request to stop
            signal.signal(signal.SIGTERM, on_sigterm)
        if tools_have_run.is_set():
            # Unlike atexit's functions, this one runs before Python waits for the threads.
            threading._register_atexit(_leave_hung_threads, status)  # type: ignore[attr-defined]


@contextmanager
def _short_messages() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end the run
    try:
        try:
            yield
            wait_for_save()
        finally:
            abandon_writer()
    except UsageError as error:
        raise _report(str(error)) from None
    except BrokenPipeError:  # as after `--help | head`
        _drop_output()
        raise SystemExit(128 + signal.SIGPIPE) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _drop_output()
        raise _report(f"Could not write {error.filename or 'the output'}: {error.strerror}.") from None
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer", str(error)):
            raise
        print(f"Rank {rank_and_world()[0]} stops, because another rank has ended.", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        say("Interrupted. The last checkpoint stands.")
        raise SystemExit(130) from None
    except SystemExit as stop:
        traceback.clear_frames(stop.__traceback__)
        _leave_group()
        raise
    _leave_group()


def _report(mistake: str) -> SystemExit:
    """Print the message, and leave it for torchrun, which then ends its own long report with it."""
    message, when = printable(f"error: {mistake}"), int(time.time())
    if os.environ.get("LOCAL_RANK", "0" if is_rank_zero() else "other") != "0":
        # Usually every rank meets the same mistake. The launcher then ends this rank once rank 0 has printed it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(SECONDS_TO_LET_RANK_ZERO_SPEAK)
    print(message, file=sys.stderr)
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # This is what torch.distributed.elastic.multiprocessing.errors writes, less the traceback. The earliest failure
        # is shown last, and the ranks that this one brings down may fail within the same second.
        record = {"message": {"message": f"(none)\n\n{message}\n", "extraInfo": {"timestamp": str(when - 1)}}}
        with suppress(UsageError):
            write_atomically(Path(file), json.dumps(record))
    return SystemExit(2)


def _leave_hung_threads(status: int) -> None:
    """Python would wait for ever for a hung thread of a pool, and it aborts if a daemon thread is inside torch."""

    def leave(*_: Any) -> None:
        try:
            atexit._run_exitfuncs()
            for file in gc.get_objects():
                if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                    with suppress(OSError, ValueError):
                        file.flush()
        finally:
            os._exit(status)

    if any(thread.name == TOOL_THREAD for thread in threading.enumerate()):
        leave()
    signal.signal(signal.SIGALRM, leave)
    signal.alarm(SECONDS_TO_LET_THREADS_END)
    atexit.register(signal.alarm, 0)


def _drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again


def _leave_group() -> None:
    if dist.is_initialized():
        # DDP must go first. If it holds the last reference to a gloo group, it joins the group's threads without
        # releasing the GIL, and now and then one of them is waiting for just that.
        gc.collect()
        dist.destroy_process_group()
