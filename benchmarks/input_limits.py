"""Preview files below and beyond the limits on input, each under a cap of 4 GB on the process's own memory."""

import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import RECIPES, options, status_gb

MB = 10**6


def files(prose):
    """Yield each case's name, file name and content."""

    def text(size):
        return (prose * (size // len(prose) + 1))[:size]

    def line(size):
        return text(size).replace("\n", " ")

    yield "1 MB of plain text", "a.txt", text(MB)
    yield "11 MB of plain text", "a.txt", text(11 * MB)
    yield "44 MB of plain text", "a.txt", text(44 * MB)
    yield "A document of 8 MB in one record", "a.jsonl", json.dumps({"text": line(8 * MB)})
    yield "A pair whose completion is 8 MB", "a.jsonl", json.dumps({"prompt": "a", "completion": line(8 * MB)})
    yield "A JSON array of 22 MB on one line", "a.json", json.dumps([{"text": line(2000)}] * 11_000)
    yield "A first line of 200 MB", "a.jsonl", json.dumps({"text": line(200 * MB)})
    yield "A line of 30 MB after 1 MB of text", "a.txt", f"{text(MB)}\n{line(30 * MB)}"
    yield "5 MB of gzip that expands to 5 GB", "a.txt.gz", gzip.compress(b"a\n" * 5 * MB) * 500


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))


def main():
    args = options(__doc__, "text_file", model="HuggingFaceTB/SmolLM2-135M")
    print("| Input | Result | Seconds | Peak GB |\n|---|---|---|---|")
    for case, name, content in files(Path(args.text_file).read_text(encoding="utf-8")):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
            flags = [f"--model_name_or_path={args.model}", f"--data_path={folder}/{name}", "--preview"]
            command = [sys.executable, RECIPES / "causal_lm.py", *flags]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            start, peak = time.perf_counter(), 0.0
            process = subprocess.Popen(command, env=os.environ | {"RAWLOOP_CACHE": folder}, preexec_fn=cap, **quiet)
            while process.poll() is None:
                peak = max(peak, status_gb(process.pid, "VmHWM"))
                time.sleep(0.05)
        result = {0: "read", 2: "refused"}.get(process.returncode, "CRASHED")
        print(f"| {case} | {result} | {time.perf_counter() - start:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
