"""Run a tool's call under a time limit, and stop a run whose tools only ever raise errors."""

import copy
import ctypes
import inspect
import json
import random
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawloop.errors import say
from rawloop.run.exits import TOOL_THREAD, tools_have_run
from rawloop.text.rl.rewards import Groups, RewardError
from rawloop.text.rl.tools import ROW, Call, Tool
from rawloop.text.rl.workers import call as plain_or_async
from rawloop.text.rl.workers import users_frames

CALLS_TO_SHOW_A_RESULT = 32  # a model's first few calls may all be bad ones
SECONDS_BETWEEN_INTERRUPTS = 0.1


@dataclass
class Result:
    text: str  # what the model is told
    is_error: bool = True
    tool: str = ""  # its name, if the call got as far as the tool
    traceback: str = ""  # if the tool raised an error


class _TimeIsUp(BaseException):
    """Raised inside a call that is too slow. A tool's `except Exception` does not catch it."""


def run_call(
    call: Call, tools: Mapping[str, Tool], row: dict[str, Any], seconds: float
) -> tuple[Result, dict[str, Any]]:
    """Return a call's result, and the row that its episode goes on with. In the main thread, the call runs there."""
    if isinstance(call, str):
        return Result(f"Error: {call}"), row
    if (tool := tools.get(name := call["name"])) is None:
        return Result(f"Error: there is no tool named {name!r}. The tools are {', '.join(tools)}."), row
    arguments, before = copy.deepcopy(call["arguments"]), row
    if ROW in inspect.signature(tool).parameters:
        # A thread that the tool has started cannot be stopped, so after a timeout the row is left to it.
        arguments[ROW], before = row, _snapshot(row)
    tools_have_run.set()
    limited = _in_main_thread if threading.current_thread() is threading.main_thread() else _in_new_thread
    if result := limited(lambda: _result_of(tool, name, arguments), seconds):
        return result, row
    return Result(f"Error: {name} took more than {seconds:g} seconds.", tool=name), before


def _result_of(tool: Tool, name: str, arguments: dict[str, Any]) -> Result:
    try:
        value = plain_or_async(tool, **arguments)
        return Result(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str), False, name
        )
    except (_TimeIsUp, KeyboardInterrupt):
        raise
    except BaseException as error:  # a tool may call exit(), or be cancelled by asyncio
        text, frames = f"Error: {type(error).__name__}: {error}", users_frames(error)
        if frames is None:  # the model's arguments do not fit, so the tool has not run
            return Result(text)
        return Result(text, tool=name, traceback="".join(traceback.format_exception(type(error), error, frames)))


def _in_main_thread(work: Callable[[], Result], seconds: float) -> Result | None:
    is_running, is_late = True, False

    def interrupt(*_: Any) -> None:
        nonlocal is_late
        if is_running:
            is_late = True
            raise _TimeIsUp

    result, handler = None, signal.signal(signal.SIGALRM, interrupt)
    try:
        with suppress(_TimeIsUp):
            try:
                # It repeats, because a pool or an event loop waits for its threads again on the way out.
                signal.setitimer(signal.ITIMER_REAL, seconds, SECONDS_BETWEEN_INTERRUPTS)
                result = work()
            finally:
                is_running = False
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    return None if is_late else result


def _in_new_thread(work: Callable[[], Result], seconds: float) -> Result | None:
    results: list[Result] = []

    def run() -> None:
        with suppress(_TimeIsUp):
            results.append(work())

    (thread := threading.Thread(target=run, name=TOOL_THREAD, daemon=True)).start()
    thread.join(seconds)
    if results:
        return results[0]
    # The thread meets this error as soon as it runs Python again, which is before it can change anything.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_TimeIsUp))
    return None


def _snapshot(row: dict[str, Any]) -> dict[str, Any]:
    """Copy a row's data. Other objects are shared, because a connection or a sandbox cannot be copied."""
    shared: dict[int, Any] = {}
    seen, waiting = set(), list[Any]([row])
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            waiting += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | deque):
            waiting += item
        elif not isinstance(item, random.Random | np.ndarray | bytearray):
            shared[id(item)] = item
    return copy.deepcopy(row, shared)


class ToolWatch:
    """Shows each tool's first traceback, and stops a run in which every call has raised an error.

    Every rank must show it the same groups. A run that `resumes` does not know how its earlier calls went.
    """

    def __init__(self, *, resumes: bool) -> None:
        self.resumes, self.calls, self.raised = resumes, 0, 0
        self.tracebacks: dict[str, str] = {}

    def checked(self, groups: Groups) -> Groups:
        """Count the calls of these groups, and return them. It raises a `RewardError` once many have all raised."""
        for tool, trace in (run for group in groups for episode in group for run in episode["tool_runs"]):
            self.calls += 1
            self.raised += bool(trace)
            if trace and tool not in self.tracebacks:
                self.tracebacks[tool] = trace.rstrip()
                say(f"The tool {tool} raised an error. Only its first is shown:\n{trace.rstrip()}")
        self._stop_if_all_raised(CALLS_TO_SHOW_A_RESULT)
        return groups

    def finish(self) -> None:
        """At the end of a run, raise that error however few its calls were."""
        if not self.resumes:
            self._stop_if_all_raised(1)

    def _stop_if_all_raised(self, at_least: int) -> None:
        if self.raised == self.calls >= at_least:
            errors = "; ".join(f"{tool}: {text.splitlines()[-1]}" for tool, text in self.tracebacks.items())
            raise RewardError(f"Every call of a tool has raised an error, {self.calls} in all. The first of {errors}")
