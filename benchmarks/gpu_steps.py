"""The recipes on one GPU, eager and compiled, beside the best peer that is installed. Nothing is downloaded.

python benchmarks/gpu_steps.py [CASE ...]
python benchmarks/gpu_steps.py --tiny    # tries the script at a size that a CPU can run

Every loop gets the same rows, and computes in bf16 with AdamW and clipping. Trained weights are in fp32. One pass over
the rows warms up, and each of three more is a round.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # each loop runs in a fork, so CUDA must not start before it

import torch
import transformers
from harness import read_jsonl, spread, write_jsonl
from step_cases import CASES, TOKENS, auto_class, config_of, token_rows
from transformers import Trainer, TrainerCallback, TrainingArguments

import rawloop as rl
from rawloop import flash, run

STEPS, ROUNDS, LONG_RUN = 4, 3, 1000
TINY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 400}
WORDS = [f"w{number}" for number in range(TOKENS)]
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}


class Measured(BaseException):
    """Ends a loop that would run on, and carries its figures."""


class Clock(TrainerCallback):
    """It is told of each step's start. After the rounds, it profiles one more pass."""

    def __init__(self):
        self.step, self.times = 0, []

    def on_step_begin(self, *_, **__):
        passes, within = divmod(self.step, STEPS)
        self.step += 1
        if within:
            return
        if on_gpu := torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if passes == ROUNDS + 1:
            kind = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
            self.profile = torch.profiler.profile(activities=[kind])
            self.profile.start()
        elif passes > ROUNDS + 1:
            self.profile.stop()
            events = self.profile.profiler.kineto_results.events()
            kernels = [
                one.duration_ns() for one in events if one.device_type().name == "CUDA" and not one.is_user_annotation()
            ]
            warm_up, *rounds = torch.tensor(self.times[:-1], dtype=torch.float64).diff().tolist()
            peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0
            raise Measured(rounds, len(kernels) / STEPS, sum(kernels) / 1e6 / STEPS, peak, warm_up - min(rounds))


def prepare(case, folder, tiny):
    """Write the model in bf16, as the hub has it, and the rows. Return their number of tokens."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = auto_class(case).from_config(config_of(case, **(TINY if tiny else {})), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    pieces = [(piece, 0.0) for piece in ("<unk>", "<s>", "</s>", *(f"▁{word}" for word in WORDS))]
    tokenizer = transformers.MBart50Tokenizer(vocab=pieces, src_lang="zh_CN", tgt_lang="en_XX")
    tokenizer.save_pretrained(folder)
    rows = token_rows(case, STEPS * case.rows)
    if case.family == "mbart":  # the recipe reads text, and the tokenizer adds two tokens to each side
        pairs = [[" ".join(WORDS[token] for token in side[2:]) for side in row.values()] for row in rows]
        write_jsonl(folder / "pairs.jsonl", [{"zh": source, "en": target} for source, target in pairs])
        rows = [dict(tokenizer(source, text_target=target)) for source, target in pairs]
    write_jsonl(folder / "rows.jsonl", rows)
    return sum(len(row["input_ids"]) + len(row["labels"]) * (case.family == "mbart") for row in rows)


def recipe(case, folder, compiled):
    name, data = ("mbart_translate", "pairs") if case.family == "mbart" else ("causal_lm", "rows")
    flags = {"model_name_or_path": folder, "data_path": folder / f"{data}.jsonl", "lora_r": 16 * case.lora}
    flags |= {"per_device_train_batch_size": case.rows, "max_steps": LONG_RUN, "torch_compile": compiled}
    flags |= {"output_dir": folder / f"run-{compiled}", "eval_fraction": 0, "max_length": 1024}
    module, clock, seed_step = import_module(f"rawloop.recipes.{name}"), Clock(), rl.seed_step
    with patch.object(rl, "seed_step", lambda *args: clock.on_step_begin() or seed_step(*args)):
        module.main(run.parse_settings(module.Args, [f"--{flag}={value}" for flag, value in flags.items()]))


def flat_attention(module, query, key, value, mask, scaling=None, **options):
    """Flattened rows need the flash-attn package. This gives Trainer torch's build of the same kernel."""
    starts, longest = options["cu_seq_lens_q"], int(options["max_length_q"])
    tensors = [tensor[0].transpose(0, 1).bfloat16() for tensor in (query, key, value)]
    kind = {"causal": True, "window": None, "scale": scaling, "dropout": 0.0}
    return flash.attend(*tensors, starts, starts, longest, longest, **kind)[None], None


def peer(case, folder, name):
    transformers.AttentionInterface.register("flat", flat_attention)
    options = {"dtype": torch.bfloat16 if case.lora else torch.float32, "use_cache": False}
    model = auto_class(case).from_pretrained(
        folder, attn_implementation="flat" if "Liger" in name else "sdpa", **options
    )
    if case.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), read_jsonl(folder / "rows.jsonl")
    settings = {"per_device_train_batch_size": case.rows, "max_steps": LONG_RUN, "bf16": torch.cuda.is_available()}
    settings |= {"output_dir": folder / "peer", "report_to": "none", "disable_tqdm": True}
    if name == "TRL":
        import datasets
        import trl

        args = trl.SFTConfig(**settings, max_length=None, gradient_checkpointing=False)
        trainer = trl.SFTTrainer(model, args, None, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    elif "Liger" in name:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        trainer = Trainer(model, TrainingArguments(**settings, use_liger_kernel=True), collator, rows)
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        trainer = Trainer(model, TrainingArguments(**settings), collator, rows)
    trainer.add_callback(Clock())
    trainer.train()


def best_peer(case):
    if not find_spec("accelerate"):
        return None
    if case.family != "mbart" and find_spec("liger_kernel") and torch.cuda.is_available():
        return "Trainer, Liger, flattened"
    return "TRL" if case.family != "mbart" and find_spec("trl") else "Trainer"


def figures_of(function, *args):
    for stream in (1, 2):  # the table stands alone, and a failure comes back as an exception
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        return function(*args)
    except Measured as end:
        return end.args


def in_a_fork(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(figures_of, function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # Trainer takes all
    transformers.logging.disable_progress_bar()
    for name in ("rawloop.recipes.causal_lm", "rawloop.recipes.mbart_translate", "peft"):
        with suppress(ImportError):
            import_module(name)  # once, for all the forks
    columns = ["Work", "Loop", "Tokens a second", "ms a step", "GPU busy, ms", "Kernels", "Peak GiB", "Warm-up, s"]
    print(f"| {' | '.join(columns)} | Compiled rawloop's speed |\n{'|---' * 9}|", flush=True)
    failures = 0
    for case in (CASES[name] for name in args.cases or CASES):
        if case.lora and not find_spec("peft"):
            print(f"| {case.title} | needs peft |")
            continue
        loops = {"rawloop": (recipe, True), "rawloop, eager": (recipe, False), best_peer(case): (peer, best_peer(case))}
        with tempfile.TemporaryDirectory() as folder:
            tokens, ours = in_a_fork(prepare, case, Path(folder), args.tiny), None
            for name, (function, choice) in (item for item in loops.items() if item[0]):
                try:
                    rounds, kernels, busy, peak, warm_up = in_a_fork(function, case, Path(folder), choice)
                except Exception as error:  # the other loops can still tell something
                    failures += 1
                    print(f"| {case.title} | {name} | failed: {error!r:.200} |", flush=True)
                    continue
                ours = rounds if choice is True else ours
                cells = [spread([tokens / one for one in rounds], 0), f"{1e3 * sorted(rounds)[1] / STEPS:.1f}"]
                cells += [f"{busy:.1f}", f"{kernels:,.0f}", f"{peak:.1f}", f"{warm_up:.0f}"]
                cells += [spread([b / a for a, b in zip(ours, rounds, strict=True)]) if ours else ""]
                print(f"| {case.title} | {name} | {' | '.join(cells)} |", flush=True)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
