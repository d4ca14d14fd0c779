"""Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct in fp32, on the self-instruct tasks as chats.

python benchmarks/distill.py seed_tasks.jsonl                         # speed and memory beside TRL's GKDTrainer
python benchmarks/distill.py seed_tasks.jsonl --part kl --steps 16    # the KL on 32 held-out tasks, before and after

For speed, each loop gets the same tokens at each step and makes the same update, which their losses must show.
"""

import math
import tempfile
from functools import partial
from pathlib import Path

from harness import compare, options, read_jsonl, recipe_command, run_peer, run_process, run_recipe, write_jsonl

from rawloop import step_rows
from rawloop.text import lm_data

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT = 32


def as_chat(task):
    example = task["instances"][0]
    question = f"{task['instruction']}\n{example['input']}".strip()
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": example["output"]}]}


def speed(args, folder, flags):
    rows, _, _ = lm_data.load_rows(str(flags["data_path"]), STUDENT, max_length=args.max_length)
    steps = [step_rows(step, size=len(rows), batch_size=args.rows, seed=42) for step in range(args.steps)]
    trained = [rows["labels"][row] != -100 for row in range(len(rows))]
    # TRL would also train on the line break that the template writes after the stop token, so it does not get that.
    lengths = [int(mask.nonzero()[0][-1]) + 1 for mask in trained]
    examples = [
        {"input_ids": rows["input_ids"][row][:end].tolist(), "completion_mask": trained[row][:end].astype(int).tolist()}
        for row, end in enumerate(lengths)
    ]
    write_jsonl(folder / "in_order.jsonl", [examples[row] for step in steps for row in step])

    def ours():
        result = run_recipe("distill.py", folder, flags, lengths, args.rows, args.steps, args.threads)
        return result | {"losses": [line["loss"] for line in read_jsonl(folder / "run" / "metrics.jsonl")]}

    peer = partial(run_peer, "trl_distill", folder, STUDENT, TEACHER, threads=args.threads)
    contenders = {
        f"rawloop, batch {args.rows}": ours,
        f"TRL, padded batch {args.rows}": partial(peer, args.rows, 1),
        f"TRL, {args.rows} batches of 1": partial(peer, 1, args.rows),
    }
    losses = {name: runs[0]["losses"] for name, runs in compare(contenders, args.rounds).items()}
    for name, values in losses.items():
        print(f"Losses of {name}:", *(f"{value:.5f}" for value in values))
    if not all(math.isclose(min(step), max(step), rel_tol=2e-3) for step in zip(*losses.values(), strict=True)):
        raise SystemExit("The loops did not make the same update.")


def held_out_kl(args, folder, flags):
    flags |= {"eval_fraction": None, "eval_on_start": True, "save_strategy": "no"}
    flags |= {"max_steps": args.steps, "per_device_train_batch_size": args.rows}
    run_process(recipe_command("distill.py", folder, flags), threads=args.threads)
    print("| Step | KL | The student's own loss | Agreement |\n|---|---|---|---|")
    for line in read_jsonl(folder / "run" / "metrics.jsonl"):
        if "eval_kl" in line:
            print("| {step} | {eval_kl:.3f} | {eval_student_loss:.3f} | {eval_agreement:.1%} |".format(**line))


def main():
    args = options(__doc__, "tasks", part="speed", rows=4, steps=3, max_length=256)
    chats = [as_chat(task) for task in read_jsonl(args.tasks)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = {"model_name_or_path": STUDENT, "teacher_model_name_or_path": TEACHER, "max_length": args.max_length}
        flags["data_path"] = write_jsonl(folder / "train.jsonl", chats[:-HELD_OUT])
        if args.part == "speed":
            speed(args, folder, flags)
        else:
            held_out_kl(
                args, folder, flags | {"eval_data_path": write_jsonl(folder / "valid.jsonl", chats[-HELD_OUT:])}
            )


if __name__ == "__main__":
    main()
