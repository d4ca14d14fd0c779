"""Start real processes: through torchrun, or forked from a server that has already paid for the imports."""

import io
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from itertools import dropwhile
from pathlib import Path

import pytest
import torch
import torch.distributed.run
from safetensors.torch import load_file

from rawloop.command import trials
from rawloop.command.check import CHECKS, check_script

ROOT = Path(__file__).resolve().parent.parent
TRANSLATE = ROOT / "recipes" / "mbart_translate.py"
CAUSAL_LM, CLASSIFY, TAG_TOKENS, DIRECTOR, GENERATE = (
    ROOT / "recipes" / f"{name}.py" for name in ("causal_lm", "classify", "tag_tokens", "director", "generate")
)
LOMO, XLA, VIDEO, VISION = (
    ROOT / "recipes" / f"{name}.py" for name in ("lomo_finetune", "xla_finetune", "video_diffusion", "vision_language")
)
MINIMAL_LM, DPO, REWARD_MODEL, GRPO = (
    ROOT / "recipes" / f"{name}.py" for name in ("minimal_lm", "dpo", "reward_model", "grpo")
)
AGENT, DISTILL, EMBED = (ROOT / "recipes" / f"{name}.py" for name in ("grpo_agent", "distill", "embed"))
ON_POLICY = ROOT / "recipes" / "distill_on_policy.py"
FORK_WORKERS = ["--run-path", "--start-method=fork"]
TIMEOUT = float(os.environ.get("RAWLOOP_TEST_TIMEOUT", 400))  # only to end a hang

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
USUAL_FAMILIES = ("bert", "bloom", "gpt2", "llama", "llava", "mbart", "mixtral", "t5")
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(  # one that is not installed is passed over
    [
        *("pytest", "torch._dynamo", "diffusers.pipelines.wan.pipeline_wan_i2v", "torch.distributed.tensor"),
        *("peft", "torch.distributed.fsdp", "torch.distributed.run", "transformers.core_model_loading"),
        *(f"transformers.models.{name}.modeling_{name}" for name in USUAL_FAMILIES),
        *(f"rawloop.recipes.{path.stem}" for path in sorted(ROOT.glob("recipes/[a-z]*.py")) if path != XLA),
        "rawloop.command.check",  # each child imports this file, and so that one
        *("sacrebleu", "warm_up"),
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def as_argv(flags):
    words = [
        [f"--{name}", *value] if isinstance(value, list) else [f"--{name}={value}"]
        for name, value in flags.items()
        if value is not None
    ]
    return [word for flag in words for word in flag]


def torchrun_words(script, flags, ranks=1, options=(), port=None):
    where = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [f"--nproc-per-node={ranks}", *where, *options, str(script), *as_argv(flags)]


def torchrun_command(*args, **options):
    """Each of its processes imports everything anew, which takes seconds. Most tests can use `launched` instead."""
    return [sys.executable, "-m", "torch.distributed.run", *torchrun_words(*args, **options)]


def _child(function, args, env, cwd, log):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    function(*args)


@contextmanager
def forked(function, *args, cwd=None, env=None):
    """Yield a running process, whose output `finish` returns, and make sure that it does not outlive the test."""
    with tempfile.NamedTemporaryFile("w+") as output:
        process = FORK.Process(
            target=_child, args=(function, args, dict(env or os.environ), cwd or os.getcwd(), output.name)
        )
        process.start()
        process.output = Path(output.name)
        try:
            yield process
        finally:
            if process.is_alive():
                for worker in children(process):
                    with suppress(ProcessLookupError):
                        os.kill(worker, signal.SIGKILL)
                process.kill()
                process.join()


def started(command, **where):
    words = [str(word) for word in command]
    return forked(os.execvp, words[0], words, **where)


def launched(*args, cwd=None, env=None, **options):
    """Start the real torchrun, and have it fork its workers, so that none of them pays for the imports."""
    return forked(torch.distributed.run.main, [*FORK_WORKERS, *torchrun_words(*args, **options)], cwd=cwd, env=env)


def children(process):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True).stdout
    return sorted(int(pid) for pid, parent in map(str.split, listing.splitlines()) if int(parent) == process.pid)


def finish(process, succeeds=True):
    wait_until(lambda: not process.is_alive())
    output = process.output.read_text()
    assert succeeds is None or (process.exitcode == 0) == succeeds, output
    return output


def run(command, succeeds=True, **where):
    with started(command, **where) as process:
        return finish(process, succeeds)


def torchrun(*args, succeeds=True, **options):
    with launched(*args, **options) as process:
        return finish(process, succeeds)


def on_ranks(ranks, function, *args, succeeds=True, cwd=None):
    """Call `function(*args)` in `ranks` processes with torchrun's variables, and return what they printed."""
    group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    envs = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
    with ExitStack() as stack:
        processes = [stack.enter_context(forked(function, *args, cwd=cwd, env=os.environ | env)) for env in envs]
        # Like a launcher: when one rank fails, the others are ended.
        wait_until(lambda: any(p.exitcode for p in processes) or not any(p.is_alive() for p in processes))
        output = "".join(process.output.read_text() for process in processes)
        assert any(process.exitcode for process in processes) != succeeds, output
    return output


def _run_script(script, argv):
    sys.argv = [str(script), *argv]
    runpy.run_path(str(script), run_name="__main__")


def train(script, flags, ranks=1, succeeds=True, cwd=None):
    """Run a recipe in forked processes: as torchrun would, but seconds sooner."""
    return on_ranks(ranks, _run_script, script, as_argv(flags), succeeds=succeeds, cwd=cwd)


def refused(script, flags, ranks=1, cwd=None):
    """Return the one message that a mistake gets."""
    output = train(script, flags, ranks, succeeds=False, cwd=cwd)
    assert "Traceback" not in output and output.count("error: ") == 1, output
    return output[output.index("error: ") :]


@contextmanager
def forked_trials():
    """Have `rawloop check` fork its trials, which spares their imports."""

    def run_forked(command, env=None):
        if command[1].endswith("reload_export.py"):
            try:
                return on_ranks(1, _run_script, command[1], command[2:])
            except AssertionError as failure:
                raise trials.TrialFailed(failure) from None
        ranks = next((int(word.split("=")[1]) for word in command if word.startswith("--nproc-per-node")), 1)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            script, *argv = dropwhile(lambda word: not word.endswith(".py"), command)
            return on_ranks(ranks, _run_script, script, argv)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "run_command", run_forked)
        patch.setattr("rawloop.command.check.run_command", run_forked)
        yield


def check(script, flags, only=CHECKS):
    """Return whether `rawloop check` passes, and what it prints."""
    with forked_trials(), redirect_stdout(io.StringIO()) as output:
        return check_script(script, as_argv(flags), list(only)), output.getvalue()


def assert_passes_check(script, flags):
    passed, output = check(script, flags)
    assert passed and output.count("pass  ") == 5, output


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def logged(folder, name):
    return [(line["step"], line[name]) for line in read_jsonl(folder / "metrics.jsonl") if name in line]


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def assert_same_run(first, second):
    """The same bits in the exports, and the same losses and norms logged once for each step."""
    torch.testing.assert_close(weights(first / "model"), weights(second / "model"), rtol=0, atol=0)
    for name in ("grad_norm", "learning_rate"):
        assert logged(first, name) == logged(second, name)
    torch.testing.assert_close(logged(first, "loss"), logged(second, "loss"), rtol=1e-6, atol=0)
