"""The user's functions run side by side, plain or async, and the order in which they finish changes nothing."""

import asyncio
import sys
import threading
import traceback

import pytest
import torch

from rawloop.text import answers, rewards
from rawloop.text.rl.workers import call, side_by_side, users_frames


def test_jobs_that_finish_backwards_give_their_own_results():
    done = [threading.Event() for _ in range(5)]

    def job(number):
        assert done[number + 1].wait(60)
        done[number].set()
        return number

    with side_by_side(4) as start:
        results = [start(job, number) for number in range(4)]
        done[4].set()  # the caller has gone on while they run
        assert [result() for result in results] == [0, 1, 2, 3]


@pytest.mark.parametrize("threads", [1, 2])
def test_one_thread_is_the_callers_and_no_job_is_under_autocast(threads):
    def job():
        return threading.current_thread() is threading.main_thread(), (torch.eye(2) @ torch.eye(2)).dtype

    with torch.autocast("cpu", torch.bfloat16), side_by_side(threads) as start:
        assert start(job)() == (threads == 1, torch.float32)


def test_async_functions_overlap_on_one_loop_that_lasts():
    arrived, all_here = [], asyncio.Event()

    async def job():
        arrived.append(None)
        if len(arrived) == 3:
            all_here.set()
        await asyncio.wait_for(all_here.wait(), 60)
        return asyncio.get_running_loop()

    with side_by_side(3) as start:
        loops = {result() for result in [start(call, job) for _ in range(3)]}
    assert loops == {call(job)}


@pytest.mark.parametrize("kind", [SystemExit, TimeoutError, asyncio.CancelledError, KeyError])
def test_an_async_reward_that_fails_is_named_with_only_its_own_frames(kind):
    async def judge(reply, row):
        await asyncio.sleep(0)
        raise kind

    with pytest.raises(rewards.RewardError, match=f"(?s)line 3: .*in judge.*{kind.__name__}") as caught:
        rewards.figures_of(judge, "reply", {}, "line 3")
    assert str(caught.value).count("File ") == 1


def test_the_loop_outlasts_a_task_that_exits_and_arguments_that_do_not_fit_have_no_frames():
    async def leave():
        sys.exit()

    async def job():
        await asyncio.gather(leave())

    with pytest.raises(SystemExit) as caught:
        call(job)
    assert traceback.extract_tb(users_frames(caught.value))[0].name == "job"
    with pytest.raises(TypeError) as caught:
        call(job, function=1)
    assert users_frames(caught.value) is None and call(asyncio.sleep, 0, 7) == 7


def test_formulas_are_compared_in_any_thread_and_one_that_takes_for_ever_is_given_up():
    pytest.importorskip("math_verify")
    cases = {r"\sqrt{8}": True, "9^{9^{9^{9}}}": False, r"\sqrt{9}": False, r"\frac{4}{\sqrt{2}}": True}
    with side_by_side(4) as start:
        results = [start(answers.same_value, answers.final_answer(rf"\boxed{{{x}}}"), r"2\sqrt{2}") for x in cases]
        assert [result() for result in results] == [*cases.values()]
