"""Preparation time, private memory, warm starts and late resumes at 200,000 and 2,000,000 generated pairs."""

import argparse
import random
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

from harness import RECIPES, run_process

from rawloop.checkpoint.manifest import MANIFEST, read_manifest, seal

LATE_STEP = 900_000


def write_corpus(path, size):
    """Sentences of 5 to 25 made-up words, drawn by Zipf's law."""
    draw = random.Random(0)
    chinese = ["".join(chr(0x4E00 + draw.randrange(3000)) for _ in range(2)) for _ in range(20_000)]
    english = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 8))) for _ in range(20_000)]
    weights = list(accumulate(1 / rank for rank in range(1, 20_001)))
    with path.open("w", encoding="utf-8") as file:
        file.write("zh\ten\n")
        for _ in range(size):
            words = draw.choices(range(20_000), cum_weights=weights, k=draw.randint(5, 25))
            file.write(f"{''.join(chinese[word] for word in words)}\t{' '.join(english[word] for word in words)}\n")


def pretend_late(run):
    """Relabel the first checkpoint as a late one, instead of training for days to get there."""
    folder = (run / "checkpoint-1").rename(run / f"checkpoint-{LATE_STEP}")
    record = read_manifest(folder)
    (folder / MANIFEST).unlink()
    seal(folder, record | {"step": LATE_STEP})


def measure(folder, size):
    write_corpus(folder / "pairs.tsv", size)

    def one_step(run, step):
        flags = ["--data_path", folder / "pairs.tsv", "--max_steps", 10**6, "--stop_after_step", step]
        command = [sys.executable, RECIPES / "mbart_translate.py", *flags, "--output_dir", folder / run]
        return run_process(command, env={"RAWLOOP_CACHE": str(folder / "cache")})

    results = {"first start": one_step("cold", 1), "warm start": one_step("warm", 1)}
    pretend_late(folder / "warm")
    return results | {f"resume at step {LATE_STEP:,}": one_step("warm", LATE_STEP + 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[200_000, 2_000_000])
    sizes, results = parser.parse_args().sizes, []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), size))
    small, large = results
    print("| Whole process, one step | Seconds, small | Seconds, large | Private MB, small | Private MB, large |")
    print("|---|---|---|---|---|")
    for name in small:
        cells = [f"{result[name]['wall_seconds']:.1f}" for result in results]
        cells += [f"{result[name]['private_gb'] * 1000:.0f}" for result in results]
        print(f"| {name} | {' | '.join(cells)} |")
    prepare = [
        result["first start"]["wall_seconds"] - result["warm start"]["wall_seconds"] for result in (small, large)
    ]
    print(f"\n{sizes[1] / sizes[0]:.0f} times the data takes {prepare[1] / prepare[0]:.1f} times as long to prepare.")


if __name__ == "__main__":
    main()
