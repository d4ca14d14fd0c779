"""Train a translation model: mBART-50, mBART-25 or another encoder-decoder, or a compact mBART from scratch.

torchrun recipes/mbart_translate.py
torchrun recipes/mbart_translate.py --config mbart50 --data_path pairs.csv
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from rawloop import (
    UsageError,
    any_rank,
    autocast_dtype,
    clip_gradients,
    ddp_setup,
    decay_param_groups,
    load_checkpoint,
    replicate,
    save_checkpoint,
    seed_step,
    set_lr,
    shard,
    step_batches,
    sync_gradients,
    warmup_schedule,
    watch_signals,
)
from rawloop.batches import eval_rows, to_device
from rawloop.data.cache import Columns, Rows
from rawloop.data.prepare import aligned_rows, hold_out, spread, text_rows, token_rows
from rawloop.data.records import Source
from rawloop.distributed import gather_in_order, rank_and_world, sum_over_ranks
from rawloop.errors import say
from rawloop.precision import count_skip
from rawloop.recipes.samples import zh_en
from rawloop.run.flags import TrainingFlags, data_sources, refuse_unused
from rawloop.run.log import Log
from rawloop.run.models import apply_model_flags, build_optimizer, from_pretrained, length_limit
from rawloop.run.outputs import clean_exit, export_model, finish_run, restore_best, stop_run
from rawloop.run.plan import best_score, due, plan_run
from rawloop.run.settings import flag, parse_settings
from rawloop.tasks import scratch_mbart, translation
from rawloop.tasks.seq2seq import Seq2SeqLoss

SIDES = ("source", "target")


@dataclass
class Args(TrainingFlags):
    src_lang: str = flag("zh_CN", "The source language, as the tokenizer spells it.", fixed=True)
    tgt_lang: str = flag("en_XX", "The target language.", fixed=True)
    source_prefix: str = flag("", "Put before each source, as T5 needs: 'translate English to German: '.", fixed=True)
    source_column: str | None = flag(None, "A name, a dotted name or a number counted from 0.")
    target_column: str | None = flag(None, "The same. By default both are found by language or a usual name.")
    target_path: str | None = flag(None, "Translations of data_path, line for line.")
    eval_target_path: str | None = flag(None, "Translations of eval_data_path, line for line.")
    label_smoothing_factor: float = flag(0.0, "Applied to the training loss only.", fixed=True, low=0, high=1)
    predict_with_generate: bool = flag(True, "false: evaluation reports only the loss, which is much quicker.")
    num_beams: int = flag(1, "Beams in evaluation, and in the export's generation settings.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_path is None:
            refuse_unused(self, "without --data_path", "target_path")
            if self.do_train or self.eval_data_path is None:
                refuse_unused(self, "on the zh-en sample, without --data_path", "src_lang", "tgt_lang")
        if self.eval_data_path is None:
            refuse_unused(self, "without --eval_data_path", "eval_target_path")
        if (self.target_path or not self.data_path) and (self.eval_target_path or not self.eval_data_path):
            refuse_unused(self, "when no file has columns", "source_column", "target_column", "header")


def read_pairs(args: Args, source: Source, target_flag: str) -> Rows:
    if target_path := getattr(args, target_flag):
        return aligned_rows(source, Source(target_path, target_flag, args.encoding), SIDES)
    source_column = translation.pair_column("source", args.source_column, args.src_lang)
    target_column = translation.pair_column("target", args.target_column, args.tgt_lang)
    return text_rows(source, {"source": source_column, "target": target_column})


def encode(pairs: Columns, counts: Counter[str], tokenizer: Any, *, prefix: str, max_length: int) -> Columns:
    sources, targets = [prefix + source for source in pairs["source"]], list(pairs["target"])
    tokenize = partial(tokenizer, return_attention_mask=False, verbose=False)
    whole = tokenize(sources, text_target=targets)
    input_ids, labels = whole["input_ids"], whole["labels"]
    for row in range(len(sources)):
        if max(len(input_ids[row]), len(labels[row])) > max_length:
            # The tokenizer cuts the text, and keeps the language code and </s>.
            cut = tokenize(sources[row], text_target=targets[row], truncation=True, max_length=max_length)
            input_ids[row], labels[row] = cut["input_ids"], cut["labels"]
            counts[f"cut to {max_length} tokens"] += 1
    unknown = tokenizer.unk_token_id
    counts["with characters unknown to the tokenizer"] += sum(
        unknown in a + b for a, b in zip(input_ids, labels, strict=True)
    )
    return {"input_ids": input_ids, "labels": labels}


def load_data(args: Args) -> tuple[Any, Any, Any, int]:
    """Return the training and evaluation rows (either may be None), the tokenizer, and the length limit."""
    train_source, valid_source = data_sources(args, sample=zh_en.pairs)
    train = read_pairs(args, train_source, "target_path") if train_source else None
    valid = read_pairs(args, valid_source, "eval_target_path") if valid_source else None
    if train is not None and valid is None:
        train, valid = hold_out(train, args.eval_fraction)

    max_length = args.max_length or 256
    if args.model_name_or_path is None:
        assert train is not None
        say("No --model_name_or_path: training a tokenizer and a compact mBART from scratch.")
        tokenizer = scratch_mbart.train_tokenizer(train, args.scratch_vocab_size)
    else:
        config = from_pretrained(AutoConfig, args)
        if not config.is_encoder_decoder:
            raise UsageError(f"--model_name_or_path: a {config.model_type} model is not an encoder-decoder.")
        max_length = length_limit(args, config, max_length)
        tokenizer = from_pretrained(AutoTokenizer, args)
    translation.set_languages(tokenizer, args.src_lang, args.tgt_lang)
    tokenize = partial(token_rows, encode=encode, tokenizer=tokenizer, prefix=args.source_prefix, max_length=max_length)
    return train and tokenize(train), valid and tokenize(valid), tokenizer, max_length


def preview(data: Rows, tokenizer: Any) -> None:
    shown = spread(data, 5)
    for input_ids, labels in zip(shown["input_ids"], shown["labels"], strict=True):
        say(f"\nreads  {len(input_ids):4} tokens: {' '.join(tokenizer.convert_ids_to_tokens(input_ids.tolist()))}")
        say(f"trains {len(labels):4} tokens: [{'] ['.join(tokenizer.convert_ids_to_tokens(labels.tolist()))}]")
    say(f"\n{data.summary()}; {data['labels'].lengths().sum():,} trained tokens")


def load_model(args: Args, tokenizer: Any, max_length: int) -> Seq2SeqLoss:
    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    if args.model_name_or_path is None:
        shape = {"width": args.scratch_width, "layers": args.scratch_layers, "max_length": max_length}
        model = scratch_mbart.compact_mbart(len(tokenizer), dropout=args.scratch_dropout, **shape)
    else:
        model = from_pretrained(AutoModelForSeq2SeqLM, args, dtype=torch.float32)
    translation.set_decoding(model, tokenizer, num_beams=args.num_beams, max_length=max_length)
    ids = {"pad_id": tokenizer.pad_token_id, "start_id": model.generation_config.decoder_start_token_id}
    summed_loss = Seq2SeqLoss(model, label_smoothing=args.label_smoothing_factor, **ids)
    apply_model_flags(model, args)
    return summed_loss


@torch.no_grad()
def evaluate(
    summed_loss: Seq2SeqLoss, valid: Rows, tokenizer: Any, args: Args, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, str]]]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    rank, world = rank_and_world()
    summed_loss.eval()
    total = torch.zeros((), device=device)
    outputs: dict[int, str] = {}
    batches = eval_rows(valid["input_ids"].lengths(), max_rows=args.per_device_eval_batch_size, rank=rank, world=world)
    for rows in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            total += summed_loss(to_device(summed_loss.collate(valid, rows), device))
            if args.predict_with_generate:
                sources = [valid["input_ids"][row] for row in rows]
                generated = summed_loss.generate(sources, synced_gpus=args.fsdp and world > 1)
                outputs.update(zip(rows, tokenizer.batch_decode(generated, skip_special_tokens=True), strict=False))
    summed_loss.train()

    metrics = {"eval_loss": sum_over_ranks(total)[0] / int(valid["labels"].lengths().sum())}
    texts = [text.strip() for text in gather_in_order(outputs)]
    if texts:
        metrics |= translation.text_metrics(texts, [valid["target"][row] for row in range(len(valid))], args.tgt_lang)
    return metrics, [
        {"source": valid["source"][row], "reference": valid["target"][row], "prediction": text}
        for row, text in enumerate(texts)
    ]


def main(args: Args) -> None:
    rank, world, device = ddp_setup(timeout=args.ddp_timeout)
    dtype = autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, max_length = load_data(args)
    if args.preview:
        return preview(train or valid, tokenizer)
    data = train or valid
    say(f"{world} x {device.type}, {dtype}. First pair: {data['source'][0][:60]} -> {data['target'][0][:60]}")
    metric_names = ["eval_loss", *(translation.text_metric_names() if args.predict_with_generate else [])]
    plan = plan_run(args, __file__, train=train, valid=valid, metrics=metric_names)

    summed_loss = load_model(args, tokenizer, max_length)
    model = summed_loss.model
    net = shard(summed_loss, device) if args.fsdp else replicate(summed_loss, device)  # FSDP2 or DDP
    if args.fsdp:
        register_fsdp_forward_method(net, "generate")
    optimizer = build_optimizer(decay_param_groups(model, args.weight_decay), args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = Log(args, plan)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        load_checkpoint(plan.checkpoint, model)

    target_counts = data["labels"].lengths()
    batches = step_batches(
        data["input_ids"].lengths() + target_counts,
        partial(summed_loss.collate, data),
        range(plan.start, plan.total),
        batch_size=plan.batch_size,
        max_rows=args.per_device_train_batch_size,
        seed=args.seed,
        rank=rank,
        world=world,
        device=device,
        packed=summed_loss.packed,
        workers=args.dataloader_num_workers,
    )
    stop_requested = watch_signals()
    skipped = 0
    metrics: dict[str, float] = {}
    predictions: list[dict[str, str]] = []

    for step, rows, micro_batches in batches:
        seed_step(args.seed, step, rank)
        targets = int(target_counts[rows].sum())  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(batch)
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=batch["targets"], rows=batch["rows"])

        scaler.unscale_(optimizer)
        norm = clip_gradients(model.parameters(), args.max_grad_norm)
        lr = warmup_schedule(
            step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, kind=args.lr_scheduler_type
        )
        broken, signalled = any_rank(~norm.isfinite(), stop_requested())  # the step's only host read
        done = step + 1
        if not broken:
            set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        log.advance()
        if broken or due(done, args.logging_steps, plan.total):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        skipped = count_skip(skipped, done, scaler.get_scale()) if broken else 0
        scaler.update()
        metrics = {}
        if due(done, plan.eval_every, plan.total):
            metrics, predictions = evaluate(summed_loss, valid, tokenizer, args, device, dtype)
            log.evaluation(done, metrics)
        score = best_score(args, metrics)  # any checkpoint that has one may turn out to be the best
        stop = signalled or (done == args.stop_after_step and done < plan.total)
        if stop or score is not None or due(done, plan.save_every, plan.total):
            options = {"state": state, "tokenizer": tokenizer, "settings": plan.settings, "keep": args.save_total_limit}
            save_checkpoint(plan.output_dir, done, model, optimizer, score=score, **options)
        if stop:
            log.close()
            raise stop_run(plan, done, signalled=signalled)

    went_back = restore_best(plan, model)
    if args.do_train:
        export_model(plan, model, tokenizer)
    if valid and args.do_eval and (went_back or not metrics):
        metrics, predictions = evaluate(summed_loss, valid, tokenizer, args, device, dtype)
        log.evaluation(plan.total, metrics)
    log.close()
    for row in predictions[:: len(predictions) // 8 + 1]:
        say(f"{row['source'][:100]}\n  model:     {row['prediction'][:100]}\n  reference: {row['reference'][:100]}")
    finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with clean_exit():
        main(parse_settings(Args))
