"""vision_language beside transformers.Trainer: SmolVLM-256M with its vision tower frozen, in fp32, 8 rows a step.

python benchmarks/vision_language.py vqa-rad seed_tasks.jsonl

Three rows in four are VQA-RAD questions and one is a self-instruct task. Both loops get the same rows at each step.
"""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, read_jsonl, recipe_command, run_peer, run_process
from peers import collate_questions, load_processor

from rawloop import mixed_rows

MODEL, BATCH = "HuggingFaceTB/SmolVLM-256M-Instruct", 8


def run_rawloop(folder, args, tokens):
    shutil.rmtree(folder / "run", ignore_errors=True)
    flags = {"config": folder / "stage.yaml", "per_device_train_batch_size": BATCH, "max_steps": args.steps}
    usage = run_process(
        recipe_command("vision_language.py", folder, flags | {"save_strategy": "no"}), threads=args.threads
    )
    lines = read_jsonl(folder / "run" / "metrics.jsonl")
    return usage | {"seconds": [line["seconds_per_step"] for line in lines[1:]], "tokens": tokens}


def prepare(folder, vqa_folder, tasks):
    """Write both datasets and stage.yaml to `folder`, and return the rows of each."""
    vqa = [
        {
            "image": str(Path(vqa_folder, "images", row["image_name"]).resolve()),
            "question": row["question"].strip(),
            "answer": str(row["answer"]).strip(),
        }
        for row in json.loads(Path(vqa_folder, "trainset.json").read_text(encoding="utf-8"))
    ]
    text = [
        {
            "question": f"{task['instruction']}\n{task['instances'][0]['input']}".strip(),
            "answer": task["instances"][0]["output"].strip(),
        }
        for task in read_jsonl(tasks)
    ]
    text = [row for row in text if len(row["question"] + row["answer"]) < 1000]  # so that no row needs cutting
    for file, rows in {"vqa": vqa, "text": text}.items():
        (folder / f"{file}.json").write_text(json.dumps(rows))
    datasets = {"vqa": {"data_path": str(folder / "vqa.json"), "weight": 3}}
    datasets["text"] = {"data_path": str(folder / "text.json"), "weight": 1}
    model = {"pretrained": MODEL, "freeze": ["*.vision_model.*"], "processor": {"do_image_splitting": False}}
    (folder / "stage.yaml").write_text(json.dumps({"model": model, "datasets": datasets}))
    return vqa, text


def main():
    args = options(__doc__, "vqa", "tasks", steps=4)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vqa, text = prepare(folder, args.vqa, args.tasks)
        mix = partial(mixed_rows, sizes=[len(vqa), len(text)], weights=[3, 1], batch_size=BATCH, seed=42)
        in_order = [(vqa + text)[row] for step in range(args.steps) for row in mix(step)]
        (folder / "in_order.json").write_text(json.dumps(in_order))
        processor = load_processor(MODEL)
        steps = [in_order[step * BATCH : (step + 1) * BATCH] for step in range(1, args.steps)]
        tokens = [int(collate_questions(rows, processor)["attention_mask"].sum()) for rows in steps]
        peer = partial(run_peer, "trainer_vision", folder, MODEL, BATCH, threads=args.threads)
        compare({"rawloop": partial(run_rawloop, folder, args, tokens), "Trainer": peer}, args.rounds)


if __name__ == "__main__":
    main()
