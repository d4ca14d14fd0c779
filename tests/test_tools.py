"""Tools that hang, raise errors or change what they are given."""

import asyncio
import random
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from edits import edited, prelude
from launch import AGENT, read_jsonl, run, train
from parrot import save_parrot, template_named
from tiny import write_jsonl

from rawloop import run as recipe
from rawloop import watch_signals
from rawloop.text import rewards
from rawloop.text.rl import tool_calls as calls


def called(tool, row, seconds=60, *, in_main=True, **arguments):
    given = {"name": "tool", "arguments": arguments}, {"tool": tool}, row, seconds
    if in_main:
        return calls.run_call(*given)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(calls.run_call, *given).result()


@pytest.mark.parametrize("in_main", [True, False])
def test_a_call_that_is_too_slow_is_stopped_and_its_changes_are_undone(in_main):
    has_ended = threading.Event()

    def spin(row):
        try:
            while True:
                row["notes"]["seen"].append(row["rng"].random())
                threading.Event().wait(0.001)
        finally:
            has_ended.set()

    lock = threading.Lock()
    result, row = called(spin, {"notes": {"seen": []}, "rng": random.Random(1), "lock": lock}, 0.2, in_main=in_main)
    assert result.is_error and "took more than" in result.text
    assert has_ended.is_set() if in_main else has_ended.wait(60)
    assert row["notes"] == {"seen": []} and row["rng"].random() == random.Random(1).random() and row["lock"] is lock


@pytest.mark.parametrize("in_main", [True, False])
def test_a_thread_that_a_slow_call_started_cannot_reach_the_episodes_row(in_main):
    release, has_written = threading.Event(), threading.Event()

    def late(row):
        release.wait()
        row["solved"].append(True)
        has_written.set()

    _, row = called(lambda row: asyncio.run(asyncio.to_thread(late, row)), {"solved": []}, 0.5, in_main=in_main)
    release.set()
    assert has_written.wait(60) and row == {"solved": []}


def test_a_call_keeps_its_changes_to_the_row_but_not_to_its_arguments():
    row, items = {"table": sqlite3.connect(":memory:")}, [2, 1]

    def tool(items, row):
        row["least"] = items.pop()
        return row["table"].execute("select 7").fetchone()

    result, after = called(tool, row, items=items)
    assert (result.text, items) == ("[7]", [2, 1]) and after is row and row["least"] == 1


def test_only_a_run_whose_every_call_has_raised_is_stopped(capsys):
    def step(*results):
        return [[{"tool_runs": [(result.tool, result.traceback) for result, _ in results if result.tool]}]]

    broken, exits, works = (called(tool, {}) for tool in (lambda: {}["\x1b"], lambda: sys.exit("\x1b[2J"), lambda: 1))
    misfit = called(lambda: 1, {}, unknown=1)
    assert "TypeError" in misfit[0].text and exits[0].is_error

    watch = calls.ToolWatch(resumes=False)
    watch.checked(step(*[misfit] * 40))  # the model's mistakes, and not the tool's
    watch.finish()
    watch.checked(step(exits, *[broken] * 30))
    assert (output := capsys.readouterr().out).count("Traceback") == 1 and "\x1b" not in output
    with pytest.raises(rewards.RewardError, match="32 in all"):
        watch.checked(step(broken))
    watch.checked(step(works, *[broken] * 40))
    watch.finish()


ENVIRONMENT = '''
import sqlite3
table = sqlite3.connect(":memory:")

def shelf(items: list[str]) -> str:
    """Count items.

    Args:
        items: Which.
    """
    items.clear()
    return {}

TOOLS.append(shelf)

def respond(messages, row):
    messages[-1].clear()
'''


@pytest.fixture
def flags(tmp_path):
    call = '<tool_call>{"name": "shelf", "arguments": {"items": ["nails"]}}</tool_call>'
    flags = {"model_name_or_path": save_parrot(tmp_path / "model", [call], template_named("qwen2_5"))}
    flags |= {"eval_data_path": write_jsonl(tmp_path / "rows.jsonl", [{"question": "How many?", "answer": "40"}])}
    return flags | {
        "do_train": False,
        "mixed_precision": "no",
        "max_turns": 3,
        "max_length": 2000,
        "output_dir": tmp_path / "run",
    }


def test_with_one_thread_a_connection_of_the_script_works(flags, tmp_path):
    script = edited(AGENT, tmp_path, prelude(ENVIRONMENT.format("table.execute('select 40').fetchone()")))
    train(script, flags | {"tool_threads": 1})
    (episode,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [turn["content"] for turn in episode["messages"] if turn["role"] == "tool"] == ["[40]"] * 2
    assert episode["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"items": ["nails"]}


def test_a_tool_that_always_raises_fails_the_run_with_its_traceback(flags, tmp_path):
    script = edited(AGENT, tmp_path, prelude(ENVIRONMENT.format("stock[0]")))
    output = train(script, flags, succeeds=False)
    assert output.count("Traceback") == 1 and "in shelf\n" in output and "NameError: name 'stock'" in output
    assert "error: Every call of a tool has raised" in output and not [*tmp_path.rglob("results.json")]


HANGS = """
import asyncio, atexit, sys, threading, torch
from concurrent.futures import ThreadPoolExecutor
from rawloop.run import exits
from rawloop.text.rl.tool_calls import run_call

def computes():
    while True:
        torch.ones(1500, 1500) @ torch.ones(1500, 1500)

never, exits.SECONDS_TO_LET_THREADS_END = threading.Event().wait, 1
tools = {
    "to_thread": lambda: asyncio.run(asyncio.to_thread(never)),
    "own timeout": lambda: ThreadPoolExecutor().submit(computes).result(0.01),
    "computes": computes,
}
notes = open("notes.txt", "w")
atexit.register(print, "at exit")
with exits.clean_exit(), ThreadPoolExecutor(1) as pool:
    for name in tools:
        given = {"name": name, "arguments": {}}, tools, {}, 0.1
        notes.write((run_call(*given) if sys.argv[1] == "main" else pool.submit(run_call, *given).result())[0].text[:5])
"""


@pytest.mark.parametrize("where", [pytest.param("main", marks=pytest.mark.slow), "threads"])
def test_a_finished_run_exits_with_0_although_its_tools_hang(where, tmp_path):
    """It needs an interpreter of its own, because a forked process skips most of Python's exit."""
    assert run([sys.executable, "-c", HANGS, where], cwd=tmp_path) == "at exit\n"
    assert (tmp_path / "notes.txt").read_text() == "Error" * 3


def test_a_finished_run_no_longer_catches_sigterm():
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    with recipe.clean_exit():
        watch_signals()
    signal.signal(signal.SIGINT, before[signal.SIGINT])
    assert signal.getsignal(signal.SIGTERM) == before[signal.SIGTERM]
