"""A first visit to a GPU: the README's commands, the updates beside the CPU's, and the speed beside a peer.

.ci/gpu
.ci/gpu --device cpu    # tries all of this at a tiny size

It goes on after a failure, and writes one report that can be pasted into a bug report.
"""

import argparse
import os
import platform
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

START = time.monotonic()  # before the imports below, which take a while on a new machine

import torch  # noqa: E402
import transformers  # noqa: E402
from harness import write_jsonl  # noqa: E402

import rawloop  # noqa: E402
from rawloop.models.scratch import train_tokenizer  # noqa: E402
from rawloop.text.chat.template import PLAIN_TEMPLATE  # noqa: E402

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "diffusers", "triton", "pytest")
CHAT = "--config chat-lora --data_path chats.jsonl --model_name_or_path model"
# The README's commands, with a local model in place of the hub's. Those in one list need the ones before them.
COMMANDS = [
    ["torchrun recipes/minimal_lm.py"],
    [
        f"torchrun recipes/causal_lm.py {CHAT} --output_dir runs/chat",
        "python recipes/generate.py --model_name_or_path runs/chat/model --chat --prompt 'Name a fruit.'",
        "torchrun recipes/dpo.py --model_name_or_path runs/chat/model --data_path pairs.jsonl --lora_r 16",
    ],
    ["rawloop copy causal_lm", f"rawloop check causal_lm.py {CHAT}"],
]
PASSED, FAILED, SKIPPED, LATE = "passed", "FAILED", "skipped", "out of time"
GRACE, MOST_FAILURES_SHOWN = 8, 12


@dataclass
class Result:
    name: str
    outcome: str
    output: str = ""


def run(name, command, deadline, cwd=None):
    """Run a command until the deadline. It is interrupted before it is killed, so that pytest still reports."""
    if time.monotonic() >= deadline:
        return Result(name, LATE)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen([*map(str, command)], cwd=cwd or ROOT, start_new_session=True, **streams)
        try:
            outcome = FAILED if process.wait(deadline - time.monotonic()) else PASSED
        except subprocess.TimeoutExpired:
            outcome = LATE
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with all that it started, which would keep the GPU's memory
            process.wait()
        output.seek(0)
        return Result(name, outcome, output.read())


def write_inputs(folder):
    """A Llama in bf16, as the hub's models are, and enough chats that some are held out."""
    sums = [(f"What is {a} plus {b}?", f"It is {a + b}.", f"It is {a + b + 1}.") for a in range(12) for b in range(12)]
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": told}] for asked, told, _ in sums]
    write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    write_jsonl(folder / "pairs.jsonl", [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in sums])
    tokenizer = train_tokenizer([text for row in sums for text in row], 400, decoder=True)
    tokenizer.chat_template = PLAIN_TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**shape, num_key_value_heads=1, vocab_size=len(tokenizer))
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "model")
    (folder / "recipes").symlink_to(ROOT / "recipes")


def without_installing(line):
    """Return the words that run a line of the README from a bare checkout."""
    program, *words = shlex.split(line)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        where = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    rawloop_main = "import sys; from rawloop.command.main import main; sys.exit(main())"
    starts = {"python": [], "torchrun": ["-m", "torch.distributed.run", *where], "rawloop": ["-c", rawloop_main]}
    return [sys.executable, *starts[program], *words]


def readme_commands(args, folder, deadline):
    def in_turn(lines):
        results = []
        for line in lines:
            if "lora" in line and not find_spec("peft"):
                results.append(Result(line, SKIPPED, "needs peft"))
            elif results and results[0].outcome == FAILED:
                results.append(Result(line, SKIPPED, "needs the result of a command that failed"))
            else:
                results.append(run(line, without_installing(line), deadline, folder))
        return results

    write_inputs(folder)
    with ThreadPoolExecutor(args.workers) as pool:
        return [result for results in pool.map(in_turn, COMMANDS) for result in results]


def updates(args, folder, deadline):
    """Most of a test's time goes into starting Python, so many run at once. That needs no plugin."""
    pytest = [sys.executable, "-m", "pytest", "-o", "addopts=", "-p", "no:cacheprovider", "-q", "--tb=short"]
    listing = run("listing the tests", [*pytest, "--collect-only", "tests/test_gpu.py", "-k", args.tests], deadline)
    if listing.outcome != PASSED:
        return [listing]
    tests = [line for line in listing.output.splitlines() if line.startswith("tests/test_gpu.py::")]

    def run_share(number):
        share, record = tests[number :: args.workers], folder / f"{number}.xml"
        whole = run("", [*pytest, f"--basetemp={folder / str(number)}", f"--junitxml={record}", *share], deadline)
        cases = ElementTree.parse(record).iter("testcase") if record.exists() else ()
        found = {case.get("name"): result_of(case) for case in cases}
        unreported = (LATE, "") if whole.outcome == LATE else (FAILED, whole.output)
        return [found.get(name) or Result(name, *unreported) for name in (test.partition("::")[2] for test in share)]

    with ThreadPoolExecutor(args.workers) as pool:
        return [result for share in pool.map(run_share, range(min(args.workers, len(tests)))) for result in share]


def result_of(case):
    for note in case:
        if note.tag == "skipped":
            return Result(case.get("name"), SKIPPED, note.get("message"))
        if note.tag in ("failure", "error"):
            return Result(case.get("name"), FAILED, note.text)
    return Result(case.get("name"), PASSED)


def speed(args, folder, deadline):
    if args.device == "cpu":
        cases = "--tiny chat-lora mbart"
    else:  # the two largest need most of an 80 GB card
        cases = "" if torch.cuda.get_device_properties(0).total_memory > 70e9 else "chat-lora mbart"
    size = "--narrow 1 --replies 8 --tokens 4" if args.device == "cpu" else "--device cuda --rounds 1"
    lines = [f"python benchmarks/gpu_steps.py {cases}".strip(), f"python benchmarks/sampling.py speed {size}"]
    return [run(line, without_installing(line), deadline) for line in lines]


# Each part's title, and the share of the visit by which it must have ended. What one leaves, the next may use.
PARTS = {
    "readme": (readme_commands, "The README's commands", 0.27),
    "updates": (updates, "Updates beside the CPU's", 0.68),
    "speed": (speed, "Speed beside the best peer", 0.98),
}


def machine(device):
    def version(package):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(package)
        return "missing"

    hardware = "No GPU: this is a trial on the CPU"
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        hardware = f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB, capability "
        hardware += f"{card.major}.{card.minor}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return [
        f"# rawloop {rawloop.__version__} on {device}\n",
        f"- {hardware}",
        f"- {platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores",
        "- " + ", ".join(f"{package} {version(package)}" for package in PACKAGES),
    ]


def described(results, *, with_all_output):
    """Return the counts, a line for each result that needs one, and the end of what the first failures printed."""
    groups = {kind: [one for one in results if one.outcome == kind] for kind in (FAILED, LATE, SKIPPED, PASSED)}
    lines = [", ".join(f"{len(group)} {kind}" for kind, group in groups.items() if group) + "\n"]
    by_reason = {}
    for one in (one for group in groups.values() for one in group):
        reason = f"{one.outcome} ({one.output})" if one.outcome == SKIPPED else one.outcome
        if one.outcome != PASSED or len(results) < 10:
            by_reason.setdefault(reason, []).append(f"`{one.name}`")
    lines += [f"- {reason}: {', '.join(names)}" for reason, names in by_reason.items()]
    shown = groups[FAILED] + groups[LATE] + groups[PASSED] * with_all_output
    for one in [one for one in shown if one.output][:MOST_FAILURES_SHOWN]:
        ending = "\n".join(line[:240] for line in one.output.strip().splitlines()[-40:])
        lines.append(f"\n`{one.name}`\n\n```\n{ending}\n```")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--minutes", type=float, default=10, help="the time for all parts together")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--tests", default="", help="which tests of updates to run, as for pytest's -k")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16), help="commands or tests at once")
    parser.add_argument("--report", type=Path, default=ROOT / "runs/gpu-report.md")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. With --device cpu, this script tries itself on the CPU.")
    if args.device == "cuda":  # each worker holds a CUDA context of about a GB, or two
        args.workers = max(1, min(args.workers, torch.cuda.get_device_properties(0).total_memory // 2**31))
    os.environ |= {"RAWLOOP_TEST_DEVICE": args.device, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if args.device == "cpu" else {}
    transformers.logging.disable_progress_bar()
    args.report.parent.mkdir(parents=True, exist_ok=True)

    lines, is_sound = machine(args.device), True
    for name in (name for name in PARTS if name in args.only):
        (part, title, share), began = PARTS[name], time.monotonic()
        print(f"{title} ...", flush=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ["RAWLOOP_CACHE"] = f"{folder}/cache"
            try:
                results = part(args, Path(folder), START + 60 * args.minutes * (share if len(args.only) > 1 else 1))
            except Exception as error:  # the other parts can still tell something
                results = [Result(title, FAILED, repr(error))]
        # There are more tests of updates than a small machine can reach.
        outcomes = {one.outcome for one in results}
        is_sound &= FAILED not in outcomes and (LATE not in outcomes or (name == "updates" and PASSED in outcomes))
        lines += [f"\n## {title} ({time.monotonic() - began:.0f} s)\n"]
        lines += described(results, with_all_output=name == "speed")
        args.report.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print("", *lines, f"\nThis report is in {args.report}", sep="\n")
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
