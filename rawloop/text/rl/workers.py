"""Call the user's functions, plain or async, side by side with each other and with sampling."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from types import TracebackType
from typing import Any

import torch

Timer = Callable[[], AbstractContextManager[Any]]
_starting = threading.Lock()


@contextmanager
def side_by_side(threads: int, waiting: Timer = nullcontext) -> Iterator[Callable[..., Callable[[], Any]]]:
    """Give `start(job, *arguments)`, which returns a function to call once for the job's result, or its error.

    Nothing tells which job has finished, so nothing can depend on that. With one thread, a job runs in the caller's,
    when its result is asked for. The wait for a result is spent inside `waiting()`.
    """
    # A new thread has no autocast, and would take the first GPU for its own.
    has_gpu = torch.cuda.is_initialized()
    on_this_gpu = partial(torch.cuda.set_device, torch.cuda.current_device()) if has_gpu else None
    pool = ThreadPoolExecutor(threads, initializer=on_this_gpu)

    def result_of(finish: Callable[[], Any]) -> Any:
        with waiting(), torch.autocast("cuda" if has_gpu else "cpu", enabled=False):
            return finish()

    def start(job: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        return partial(result_of, partial(job, *arguments) if threads == 1 else pool.submit(job, *arguments).result)

    try:
        yield start
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Return what a plain or an async function gives. If this thread is interrupted, an async one is cancelled."""
    if not inspect.isawaitable(given := function(*arguments, **keywords)):
        return given
    with _starting:
        future = asyncio.run_coroutine_threadsafe(_outcome(given), _event_loop(os.getpid()))
    try:
        while not wait([future], timeout=0.05).done:  # a thread can be interrupted only between two waits
            pass
    finally:
        future.cancel()
    value, error = future.result()
    if error is not None:
        raise error
    return value


def users_frames(error: BaseException) -> TracebackType | None:
    """Return an error's traceback from the user's function on, or None if that function never began."""
    frames = error.__traceback__ and error.__traceback__.tb_next  # the first is the frame that caught it
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return frames


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # asyncio would put errors of its own in place of some
        return None, error


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """A process has one loop for all its calls, because a client or a semaphore belongs to the first that uses it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit):  # a task that calls exit() stops the loop
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop
