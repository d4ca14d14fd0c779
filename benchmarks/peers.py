"""The loops that rawloop is compared with. `harness.run_peer` starts each one in a process of its own.

python benchmarks/peers.py PEER FOLDER '[its arguments, as JSON]'

A peer reads its rows from the folder, and its figures are written to peer.json there. Each imports its own libraries,
so that no peer's memory counts those of another.
"""

import json
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

QUIET = {"save_strategy": "no", "report_to": "none"}
# TRL turns both of these on by default. rawloop's side of each benchmark has neither.
PLAIN_TRL = QUIET | {"bf16": False, "gradient_checkpointing": False}
LOAD_IN_FP32 = {"model_init_kwargs": {"dtype": "float32"}}


def read_rows(path):
    """Not the harness's reader, because that would import rawloop into the peer's process."""
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.splitlines()]


def real_tokens(batch):
    """A packed batch has no padding, and so no mask."""
    return batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()


def train_and_time(trainer, count_tokens=real_tokens):
    """Return the seconds and tokens of every step of a Trainer but the first. `count_tokens` is given each batch."""
    from transformers import TrainerCallback

    ends, tokens = [], [0]
    training_step = trainer.training_step

    def counting_step(model, batch, *args, **kwargs):
        tokens[-1] += int(count_tokens(batch))
        return training_step(model, batch, *args, **kwargs)

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            tokens.append(0)

    trainer.training_step = counting_step
    trainer.add_callback(Clock())
    trainer.train()
    return {"seconds": [end - start for start, end in pairwise(ends)], "tokens": tokens[1:-1]}


def trl_sft(folder, name, variant, epochs, with_lora=False):
    """TRL's SFTTrainer."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    cuts = {"padded": (8, 1), "single": (1, 8), "packed": (2, 1), "packed-16": (2, 8), "padded-16": (2, 8)}
    batch_size, accumulation = cuts[variant]
    args = SFTConfig(
        folder / "trl",
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        packing=variant.startswith("packed"),
        max_length=512,
        num_train_epochs=epochs,
        **PLAIN_TRL,
        **LOAD_IN_FP32,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    rows = Dataset.from_list(read_rows(folder / "rows.jsonl"))
    return train_and_time(SFTTrainer(name, args, train_dataset=rows, peft_config=lora if with_lora else None))


def trl_distill(folder, student_name, teacher_name, batch_size, accumulation):
    """TRL's GKDTrainer, with the forward KL on fixed text. Its DistillationTrainer only samples."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    args = GKDConfig(
        folder / "trl",
        lmbda=0.0,
        beta=0.0,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=5e-5,
        logging_steps=1,
        **PLAIN_TRL,
    )
    student = AutoModelForCausalLM.from_pretrained(student_name, dtype=torch.float32)
    teacher = AutoModelForCausalLM.from_pretrained(teacher_name, dtype=torch.float32)
    # The collator wants a prompt, but takes the tokens and their mask as they are given.
    rows = Dataset.from_list([row | {"prompt": ""} for row in read_rows(folder / "in_order.jsonl")])
    tokenizer = AutoTokenizer.from_pretrained(student_name)
    trainer = GKDTrainer(student, teacher, args, train_dataset=rows, processing_class=tokenizer)
    figures = train_and_time(trainer)
    return figures | {"losses": [line["loss"] for line in trainer.state.log_history if "loss" in line]}


def trl_post_training(folder, name, method, batch_size, max_new_tokens):
    """TRL's DPOTrainer, RewardTrainer or GRPOTrainer. All steps are timed together."""
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    from rawloop.recipes.grpo import reward

    rows, times = Dataset.from_list(read_rows(folder / "rows.jsonl")), []
    common = PLAIN_TRL | LOAD_IN_FP32 | {"output_dir": folder / "trl", "num_train_epochs": 1}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    def rewards(completions, answer, **_):
        pairs = zip(completions, answer, strict=True)
        return [reward(reply[0]["content"], {"answer": right}) for reply, right in pairs]

    if method == "grpo":
        replies = 8 * batch_size  # TRL's batch counts replies, and each prompt gets eight
        args = trl.GRPOConfig(per_device_train_batch_size=replies, max_completion_length=max_new_tokens, **common)
        trainer = trl.GRPOTrainer(name, rewards, args, rows)
    else:
        kind, settings = (trl.DPOTrainer, trl.DPOConfig) if method == "dpo" else (trl.RewardTrainer, trl.RewardConfig)
        args = settings(per_device_train_batch_size=batch_size, max_length=2048, **common)
        trainer = kind(name, args=args, train_dataset=rows)
    trainer.add_callback(Clock())
    trainer.train()
    return {"seconds": times[-1] - times[0]}


def trainer_classify(folder, name, overrides):
    """transformers' Trainer on a classifier. `overrides` are more of its arguments."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [
        {**tokenizer(row["text"], truncation=True, max_length=128), "label": row["label"]}
        for row in read_rows(folder / "train.jsonl")
    ]
    args = TrainingArguments(folder / "trainer", per_device_train_batch_size=32, **QUIET, **overrides)
    set_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len({row["label"] for row in rows}))
    return train_and_time(Trainer(model, args, train_dataset=rows, processing_class=tokenizer))


def trainer_translate(folder, steps, variant):
    """transformers' Trainer on an encoder-decoder, with its `defaults` or `tuned`."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

    model = AutoModelForSeq2SeqLM.from_pretrained(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    rows = [dict(tokenizer(pair["source"], text_target=pair["target"])) for pair in read_rows(folder / "pairs.json")]
    batching = {"per_device_train_batch_size": 32}
    if variant == "tuned":
        batching = {
            "per_device_train_batch_size": 8,
            "gradient_accumulation_steps": 4,
            "train_sampling_strategy": "group_by_length",
        }
    args = TrainingArguments(folder / "trainer", max_steps=steps, **QUIET, **batching)
    trainer = Trainer(model, args, data_collator=DataCollatorForSeq2Seq(tokenizer, model), train_dataset=rows)
    return train_and_time(trainer, lambda batch: real_tokens(batch) + (batch["labels"] != -100).sum())


def load_processor(name):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(name, do_image_splitting=False)


def collate_questions(rows, processor):
    """Return a padded batch of questions about pictures, in which only the answers are trained."""
    from PIL import Image

    images = [[Image.open(row["image"]).convert("RGB")] if "image" in row else [] for row in rows]
    chats = [
        [
            {"role": "user", "content": [*({"type": "image"} for _ in own), {"type": "text", "text": row["question"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
        ]
        for row, own in zip(rows, images, strict=True)
    ]
    texts = processor.apply_chat_template(chats)
    batch = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
    batch["labels"] = batch["input_ids"].new_full(batch["input_ids"].shape, -100)
    for index, row in enumerate(rows):
        end = int(batch["attention_mask"][index].sum()) - 1  # before the closing line break
        start = end - len(processor.tokenizer(" " + row["answer"])["input_ids"]) - 1
        batch["labels"][index, start:end] = batch["input_ids"][index, start:end]
    return batch


def trainer_vision(folder, name, batch_size):
    """transformers' Trainer on a vision-language model whose vision tower is frozen."""
    from transformers import AutoModelForImageTextToText, Trainer, TrainingArguments

    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    model.model.vision_model.requires_grad_(False)
    args = TrainingArguments(
        folder / "trainer",
        per_device_train_batch_size=batch_size,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        **QUIET,
    )
    rows, collate = read_rows(folder / "in_order.json"), partial(collate_questions, processor=load_processor(name))
    return train_and_time(Trainer(model, args, train_dataset=rows, data_collator=collate))


def lomo_or_adamw(folder, name, variant, steps):
    """lomo-optim as its README uses it, `plain` or `clipped`; or `adamw`. The second half of the steps is timed."""
    from transformers import AutoModelForCausalLM

    rows = read_rows(folder / "rows.jsonl")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train().to(device)
    model.activation_checkpointing_enable({"use_reentrant": False})
    if variant == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    else:
        from lomo_optim import Lomo

        clipping = {"clip_grad_norm": 1.0} if variant == "clipped" else {}
        optimizer = Lomo(model, lr=1e-4, **clipping)

    seconds, per_step = [], len(rows) // steps
    for step in range(steps):
        start = time.perf_counter()
        tokens = torch.tensor([row["input_ids"] for row in rows[step * per_step : (step + 1) * per_step]]).to(device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        if variant == "adamw":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            if variant == "clipped":
                optimizer.grad_norm(loss)
                loss = model(tokens, labels=tokens, use_cache=False).loss
            optimizer.fused_backward(loss, 1e-4)
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[steps // 2 :]}


def padded_loop(folder):
    """transformers and torch alone, as most people would write the loop."""
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder / "model").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    seconds, tokens = [], []
    for rows in read_rows(folder / "steps.jsonl"):
        start = time.perf_counter()
        labels = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-100).to(device)
        loss = model(labels.clamp(min=0), attention_mask=(labels != -100).long(), labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
        tokens.append(sum(map(len, rows)))
    return {"seconds": seconds[1:], "tokens": tokens[1:]}


def cached_ranking(folder, name, cut):
    """sentence-transformers' cached loss in a bare loop, on the steps in steps.json. Tokenising is not timed."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    model = SentenceTransformer(name, device="cuda" if torch.cuda.is_available() else "cpu").train()
    loss_of = CachedMultipleNegativesRankingLoss(model, **cut)
    optimizer, seconds, tokens = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True), [], []
    for pairs in read_rows(folder / "steps.json"):
        columns = [batch_to_device(model.preprocess(list(texts)), model.device) for texts in zip(*pairs, strict=True)]
        tokens.append(sum(int(real_tokens(column)) for column in columns))
        start = time.perf_counter()
        loss_of(columns, None).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[1:], "tokens": tokens[1:]}


if __name__ == "__main__":
    peer, folder, arguments = globals()[sys.argv[1]], Path(sys.argv[2]), json.loads(sys.argv[3])
    (folder / "peer.json").write_text(json.dumps(peer(folder, *arguments)))
