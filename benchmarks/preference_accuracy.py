"""Held-out accuracy of DPO or the reward model beside TRL's, on Anthropic's HH pairs: distilgpt2 with LoRA.

python benchmarks/preference_accuracy.py dpo hh-harmless/train.jsonl hh-harmless/test.jsonl --pairs 768
python benchmarks/preference_accuracy.py reward_model hh-harmless/train.jsonl hh-harmless/test.jsonl

Both loops make one pass over the same pairs in the same order. To suit a CPU, a pair keeps only the end of its last
question and the start of each answer. The text is offensive, and none of it is printed.
"""

import json
import math
import statistics
import tempfile
from pathlib import Path

from harness import options, read_jsonl, recipe_command, run_peer, run_process, write_jsonl

from rawloop import step_rows

HUMAN, ASSISTANT, SIDES, BATCH = "\n\nHuman:", "\n\nAssistant:", ("chosen", "rejected"), 16


def shortened(path, args):
    """Return the pairs that still have one prompt and two answers once cut, and those pairs' whole answers."""
    pairs, whole = [], []
    for row in read_jsonl(path):
        (prompt, _, chosen), (other, _, rejected) = (row[side].rpartition(ASSISTANT) for side in SIDES)
        question = " ".join(prompt.rpartition(HUMAN)[2].split()[-args.question_words :])
        answers = [" " + " ".join(answer.split()[: args.answer_words]) for answer in (chosen, rejected)]
        if prompt == other and answers[0] != answers[1] and " " not in answers:
            pairs.append({"prompt": f"Human: {question}{ASSISTANT}", **dict(zip(SIDES, answers, strict=True))})
            whole.append({"chosen": chosen, "rejected": rejected})
    return pairs, whole


def shorter_is_chosen(pairs):
    """The accuracy of preferring the answer with fewer characters. A tie counts as half."""
    gaps = [len(pair["rejected"]) - len(pair["chosen"]) for pair in pairs]
    return statistics.mean(float(gap > 0) if gap else 0.5 for gap in gaps)


def report(name, count, accuracy, loss=None):
    error = math.sqrt(accuracy * (1 - accuracy) / count)
    print(f"| {name} | {accuracy:.1%} | {100 * error:.1f} | {'' if loss is None else f'{loss:.3f}'} |", flush=True)


def main():
    sizes = {"pairs": 2000, "question_words": 16, "answer_words": 24}
    args = options(__doc__, "method", "train", "valid", model="distilbert/distilgpt2", rate=5e-4, seed=42, **sizes)
    (train, _), (valid, whole) = shortened(args.train, args), shortened(args.valid, args)
    train = train[: args.pairs]
    steps = len(train) // BATCH
    print(f"{steps} steps of {BATCH} pairs, and {len(valid)} held-out pairs")
    print("\n| Method | Accuracy | Standard error, in points | Loss |\n|---|---|---|---|")
    report("Prefer the shorter answer, whole", len(valid), shorter_is_chosen(whole))
    report("Prefer the shorter answer, as cut", len(valid), shorter_is_chosen(valid))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        order = [step_rows(step, size=len(train), batch_size=BATCH, seed=args.seed) for step in range(steps)]
        write_jsonl(folder / "in_order.jsonl", [train[row] for rows in order for row in rows])
        flags = {
            "data_path": write_jsonl(folder / "train.jsonl", train),
            "eval_data_path": write_jsonl(folder / "valid.jsonl", valid),
            "eval_fraction": None,
            "model_name_or_path": args.model,
            "lora_r": 16,
            "learning_rate": args.rate,
            "lr_scheduler_type": "linear",
            "warmup_steps": 0,
            "max_steps": steps,
            "per_device_train_batch_size": BATCH,
            "seed": args.seed,
        }
        run_process(recipe_command(f"{args.method}.py", folder, flags), threads=args.threads)
        ours = json.loads((folder / "run" / "results.json").read_text())
        if len(read_jsonl(folder / "run" / "predictions.jsonl")) != len(valid):
            raise SystemExit("The recipe dropped held-out pairs, so the two loops would be scored on different rows.")
        report(f"rawloop's {args.method}", len(valid), ours["eval_accuracy"], ours["eval_loss"])
        settings = args.model, args.method, args.rate, BATCH, args.seed
        theirs = run_peer("preference_accuracy_trl.py", folder, *settings, threads=args.threads)
        report(f"TRL's {args.method}", len(valid), theirs["accuracy"], theirs["loss"])


if __name__ == "__main__":
    main()
