"""This checkout beside an earlier commit, on the workloads of docs/benchmarks.md. Needs Linux and two cores.

python benchmarks/against_release.py DATA [--commit 37ddb1c] [--only translation,tagging]

DATA holds the data sets, in folders named as below. The two versions run at the same time, each on one core, and
change cores every round, so that a machine whose speed drifts slows both alike. The xla workload runs only if it is
named, in an environment with that extra.
"""

import os
import random
import shutil
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import causal_lm
import classify
import large_corpus
import lomo
import translation
import vision_language
from harness import RECIPES, options, read_jsonl, recipe_command, run_process, spread, write_jsonl


def workloads(data, folder):
    """Return, by name, a function that prepares the workload and gives its recipe, steps, batch size and flags."""
    tasks, ratings = data / "self-instruct/seed_tasks.jsonl", data / "nsmc/ratings_train_sample.txt"
    english, chinese, german = (data / f"ntrex/newstest2019-{n}.txt" for n in ("src.eng", "ref.zho-CN", "ref.deu"))

    def files(model, path, **flags):
        return {"model_name_or_path": model, "data_path": path, **flags}

    def mbart():
        translation.prepare(folder, str(chinese), str(english))
        return "mbart_translate", 9, 32, translation.files_in(folder)

    def lomo_on(tokens, steps, **flags):
        draw = random.Random(0)
        rows = write_jsonl(folder / "ids.jsonl", [{"input_ids": draw.choices(range(100, 49_000), k=256)}] * 16)
        flags = {"gradient_checkpointing": True, "mixed_precision": None, "learning_rate": 1e-4} | flags
        return "lomo_finetune", steps, tokens // 256, files(lomo.MODEL, rows, **flags)

    def vision():
        vision_language.prepare(folder, data / "vqa-rad", tasks)
        return "vision_language", 4, 8, {"config": folder / "stage.yaml"}

    def video(cached):
        import video_cache  # needs the video extra, which an XLA environment may lack

        flags = video_cache.prepare(folder, data / "asl-clips") | {"cache_latents": cached, "train_batch_size": None}
        return "video_diffusion", 200 if cached else 20, 2, flags

    def instructions():
        rows = write_jsonl(folder / "tasks.jsonl", causal_lm.first_tasks(tasks))
        return "causal_lm", 5, 8, files(causal_lm.MODEL, rows, max_length=512)

    def corpus():
        large_corpus.write_corpus(folder / "pairs.tsv", 200_000)
        return "mbart_translate", 1, 8, {"data_path": folder / "pairs.tsv"}

    tatoeba = {"config": "mbart_scratch", "data_path": data / "tatoeba-cmn-eng/cmn.txt"}
    t5 = {"target_path": german, "source_prefix": "translate English to German: ", "src_lang": "en", "tgt_lang": "de"}
    nsmc = files(classify.MODEL, ratings, max_length=128)
    spans = files("sentence-transformers/all-MiniLM-L6-v2", data / "toxic-spans/tsd_train.csv")
    plays = files("distilbert/distilgpt2", data / "tinyshakespeare/input.txt", max_length=128)
    return {
        "translation": mbart,
        "tatoeba": lambda: ("mbart_translate", 60, 64, tatoeba | {"source_column": 1, "target_column": 0}),
        "t5": lambda: ("mbart_translate", 15, 8, files("google-t5/t5-small", english, **t5)),
        "instructions": instructions,
        "shakespeare": lambda: ("causal_lm", 6, 8, plays),
        "classification": lambda: ("classify", 21, 32, nsmc),
        "tagging": lambda: ("tag_tokens", 31, 16, spans),
        "lomo": lambda: lomo_on(256, 6, max_grad_norm=0, logging_steps=3),
        "lomo-clipped": lambda: lomo_on(256, 4),
        "adalomo": lambda: lomo_on(256, 4, max_grad_norm=0, optim="adalomo"),
        "lomo-2048": lambda: lomo_on(2048, 2, max_grad_norm=0),
        "video": lambda: video(False),
        "video-cached": lambda: video(True),
        "vision": vision,
        "first-start": corpus,
        "xla": lambda: ("xla_finetune", 12, 8, nsmc | {"task": "classify", "global_batch_size": 32}),
    }


def run_version(root, folder, core, workload):
    """Return the mean seconds of a step, without the first and any that compiled, and the peak private memory.

    A run of one step is there to time the preparation of its data, so it counts whole, and starts with no cache.
    """
    recipe, steps, batch_size, flags = workload
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = flags | {"max_steps": steps, "per_device_train_batch_size": batch_size, "save_strategy": "no"}
    python, _, *words = recipe_command(recipe, folder, flags)
    command = ["taskset", "-c", core, python, root / "recipes" / f"{recipe}.py", *words]
    cache = folder / "run-cache"
    if steps == 1:
        shutil.rmtree(cache, ignore_errors=True)
    usage = run_process(command, threads=1, env={"PYTHONPATH": str(root), "RAWLOOP_CACHE": str(cache)})
    if steps == 1:
        return usage["wall_seconds"], usage["private_gb"]
    lines = read_jsonl(folder / "run" / "metrics.jsonl")
    steady = [now for before, now in pairwise(lines) if now.get("compiles") == before.get("compiles")]
    return statistics.mean(line["seconds_per_step"] for line in steady), usage["private_gb"]


def main():
    args = options(__doc__, "data", commit="37ddb1c", only="", rounds=2)
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        folder = Path(name)
        archive = subprocess.run(["git", "-C", RECIPES.parent, "archive", args.commit], capture_output=True, check=True)
        (folder / "then").mkdir()
        subprocess.run(["tar", "-x", "-C", folder / "then"], input=archive.stdout, check=True)
        roots, outputs = [folder / "then", RECIPES.parent], [folder / "then-output", folder / "now-output"]
        every = workloads(Path(args.data).resolve(), folder)
        print("| Workload | s a step then | s a step now | Speed now over then | Memory now over then |")
        print("|---|---|---|---|---|")
        for name in args.only.split(",") if args.only else [name for name in every if name != "xla"]:
            workload = every[name]()
            orders = [cores[::-1] if number % 2 else cores for number in range(args.rounds)]
            rounds = [list(pool.map(run_version, roots, outputs, order, [workload] * 2)) for order in orders]
            cells = [[then[0], now[0], then[0] / now[0], now[1] / then[1]] for then, now in rounds]
            print(f"| {name} | {' | '.join(spread(column) for column in zip(*cells, strict=True))} |", flush=True)


if __name__ == "__main__":
    main()
