"""A step of GRPO whose reward waits, as for a judge on a server: rewards side by side, and one after another.

python benchmarks/slow_rewards.py

A step has 32 replies of 16 tokens from a small new model, so nearly all of its time is the reward's.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from harness import RECIPES, options, read_jsonl, recipe_command, run_process, spread

REWARDS = {
    "plain": "import time\ndef reward(reply, row):\n    time.sleep({})\n    return len(reply)\n",
    "async": "import asyncio\nasync def reward(reply, row):\n    await asyncio.sleep({})\n    return len(reply)\n",
}
START = 'if __name__ == "__main__":'


def step_seconds(args, folder, kind, threads):
    shutil.rmtree(folder / "run", ignore_errors=True)
    recipe = (RECIPES / "grpo.py").read_text(encoding="utf-8")
    script = folder / "slow_grpo.py"
    script.write_text(recipe.replace(START, REWARDS[kind].format(args.seconds) + START), encoding="utf-8")
    flags = {"global_batch_size": 4, "num_generations": 8, "max_new_tokens": 16, "max_steps": 2, "save_strategy": "no"}
    run_process(recipe_command(script, folder, flags | {"reward_threads": threads}), threads=args.threads)
    return statistics.mean(line["seconds_per_step"] for line in read_jsonl(folder / "run" / "metrics.jsonl"))


def main():
    args = options(__doc__, seconds=0.5)
    contenders = {"--reward_threads 1": ("plain", 1), "the defaults": ("plain", None), "async": ("async", None)}
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[step_seconds(args, Path(folder), *one) for one in contenders.values()] for _ in range(args.rounds)]
    print("| Rewards | s a step | Speed |\n|---|---|---|")
    for at, name in enumerate(contenders):
        print(f"| {name} | {spread([one[at] for one in rounds])} | {spread([one[0] / one[at] for one in rounds])} |")


if __name__ == "__main__":
    main()
