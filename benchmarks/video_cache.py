"""video_diffusion with and without cache_latents, on a folder of real clips named for what they show.

python benchmarks/video_cache.py asl-clips

The pipeline is the sample's tiny one with random weights, so the ratio says little about a full-sized model.
"""

import csv
import shutil
import statistics
import tempfile
from pathlib import Path

from harness import options, read_jsonl, recipe_command, run_process, spread

from rawloop.samples.shapes import write_pipeline


def prepare(folder, clips):
    """Write the pipeline and a table of the clips to `folder`, and return the recipe's flags."""
    write_pipeline(folder / "pipeline", patch=2)
    with (folder / "clips.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [[clip.name, clip.stem] for clip in sorted(Path(clips).iterdir())]
        csv.writer(file).writerows([["video_path", "caption"], *rows])
    flags = {"base_model_path": folder / "pipeline", "data_path": folder / "clips.csv", "video_folder": clips}
    return flags | {"target_height": 96, "target_width": 128, "train_frame_num_range": 17, "train_batch_size": 2}


def seconds_a_step(folder, flags, args, cached):
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = flags | {"max_steps": args.steps, "cache_latents": cached}
    run_process(
        recipe_command("video_diffusion.py", folder, flags), threads=args.threads, env={"RAWLOOP_CACHE": str(folder)}
    )
    return statistics.mean(line["seconds_per_step"] for line in read_jsonl(folder / "run" / "metrics.jsonl")[1:])


def main():
    args = options(__doc__, "clips", steps=9)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = prepare(folder, args.clips)
        rounds = [[seconds_a_step(folder, flags, args, cached) for cached in (False, True)] for _ in range(args.rounds)]
    plain, cached = zip(*rounds, strict=True)
    print(f"Seconds a step: {spread(plain)} encoding each time, {spread(cached)} from the cache.")
    print(f"The cache is {spread([first / second for first, second in rounds], 1)} times as fast.")


if __name__ == "__main__":
    main()
