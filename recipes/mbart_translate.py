"""Train an encoder-decoder (mBART, T5, Marian, BART, ...) to translate, summarise or reply, or a new compact mBART.

torchrun recipes/mbart_translate.py
torchrun recipes/mbart_translate.py --config mbart50 --data_path pairs.csv
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.data.prepare import aligned_rows, hold_out, text_rows, token_rows
from rawloop.data.records import Source
from rawloop.errors import import_extra
from rawloop.run import flag
from rawloop.samples import zh_en
from rawloop.text import (
    hidden_and_router_loss,
    may_skip_weights,
    output_head,
    scratch_mbart,
    translation,
    use_row_attention,
)


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.TrainingFlags):
    src_lang: str = flag("zh_CN", "The source language, as the tokenizer spells it.", fixed=True)
    tgt_lang: str = flag("en_XX", "The target language.", fixed=True)
    source_prefix: str = flag("", "Put before each source, as T5 needs: 'translate English to German: '.", fixed=True)
    source_column: str | None = flag(None, "A name, a dotted name or a number counted from 0.")
    target_column: str | None = flag(None, "The same. By default both are found by language or a usual name.")
    target_path: str | None = flag(None, "Translations of data_path, line for line.")
    eval_target_path: str | None = flag(None, "Translations of eval_data_path, line for line.")
    label_smoothing_factor: float = flag(0.0, "Applied to the training loss only.", fixed=True, low=0, high=1)
    predict_with_generate: bool = flag(True, "false: evaluation reports only the loss, which is much quicker.")
    rouge: bool = flag(False, "Also score the predictions with ROUGE, as summaries and replies are.")
    num_beams: int = flag(1, "Beams in evaluation, and in the saved model's generation settings.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.predict_with_generate:
            run.refuse_unused(self, "with --predict_with_generate false", "rouge")
        if self.rouge:
            import_extra("rouge_score", "--rouge", install="rouge-score")
        if self.model_name_or_path is None:
            run.refuse_unused(self, "without --model_name_or_path", "tokenizer_name", "config_name")
        if self.data_path is None:
            run.refuse_unused(self, "without --data_path", "target_path")
            if self.do_train or self.eval_data_path is None:
                run.refuse_unused(self, "on the zh-en sample, without --data_path", "src_lang", "tgt_lang")
        if self.eval_data_path is None:
            run.refuse_unused(self, "without --eval_data_path", "eval_target_path")
        if (self.target_path or not self.data_path) and (self.eval_target_path or not self.eval_data_path):
            run.refuse_unused(self, "when no file has columns", "source_column", "target_column", "header")


def read_pairs(args: Args, source: Source, target_flag: str) -> Rows:
    if target_path := getattr(args, target_flag):
        return aligned_rows(source, Source(target_path, target_flag, args.encoding), ("source", "target"))
    source_column = translation.pair_column("source", args.source_column, args.src_lang)
    target_column = translation.pair_column("target", args.target_column, args.tgt_lang)
    return text_rows(source, {"source": source_column, "target": target_column})


def load_data(args: Args) -> tuple[Any, Any, Any, int]:
    """Return the training and evaluation rows (either may be None), the tokenizer, and the length limit."""
    train_source, valid_source = run.data_sources(args, sample=zh_en.pairs)
    train = read_pairs(args, train_source, "target_path") if train_source else None
    valid = read_pairs(args, valid_source, "eval_target_path") if valid_source else None
    if train is not None and valid is None:
        train, valid = hold_out(train, args.eval_fraction)

    max_length = args.max_length or 256
    if args.model_name_or_path is None:
        assert train is not None
        rl.say("No --model_name_or_path: training a tokenizer and a compact mBART from scratch.")
        tokenizer = scratch_mbart.train_tokenizer(train, args.scratch_vocab_size)
    else:
        config = run.from_pretrained(AutoConfig, args)
        if not config.is_encoder_decoder:
            raise rl.UsageError(f"--model_name_or_path: a {config.model_type} model is not an encoder-decoder.")
        max_length = run.length_limit(args, config, max_length)
        if hasattr(config, "source_prefix") and not args.source_prefix:
            args.source_prefix = config.source_prefix
            rl.say(f"Using the --source_prefix that the model was trained with: {args.source_prefix!r}")
        tokenizer = run.from_pretrained(AutoTokenizer, args)
    translation.set_languages(tokenizer, args.src_lang, args.tgt_lang)
    options: Any = {"prefix": args.source_prefix, "max_length": max_length, "as_text": args.control_strings != "tokens"}

    def tokenize(pairs: Rows) -> Rows:
        return token_rows(pairs, translation.encode_pairs, tokenizer, **options)

    return train and tokenize(train), valid and tokenize(valid), tokenizer, max_length


def load_model(args: Args, tokenizer: Any, max_length: int) -> Any:
    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    if args.model_name_or_path is None:
        shape = {"width": args.scratch_width, "layers": args.scratch_layers, "max_length": max_length}
        model = scratch_mbart.compact_mbart(len(tokenizer), dropout=args.scratch_dropout, **shape)
    else:
        model = run.from_pretrained(AutoModelForSeq2SeqLM, args, **run.load_options(args))
    translation.set_decoding(model, tokenizer, num_beams=args.num_beams, max_length=max_length)
    if args.source_prefix:
        model.config.source_prefix = args.source_prefix  # so that generate.py applies it
    return model


class Loss(nn.Module):
    """One micro-batch's summed loss. Change what is trained here."""

    def __init__(self, model: Any, label_smoothing: float) -> None:
        super().__init__()
        self.model, self.head, self.label_smoothing = model, output_head(model), label_smoothing

    def forward(self, batch: rl.Packed) -> Tensor:
        # Evaluation reports the plain cross-entropy, which can be compared across smoothing factors.
        smoothing = self.label_smoothing if self.training else 0.0
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none", label_smoothing=smoothing)

        return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss

    def generate(self, sources: list[Any], **options: Any) -> Tensor:
        return translation.translate(self.model, sources, **options)


def build_optimizer(groups: list[dict[str, Any]], model: nn.Module, args: Args) -> torch.optim.Optimizer:
    adam: Any = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=args.learning_rate)
    if args.optim == "muon":
        return rl.MuonWithAdamW(groups, model, **adam)
    if args.optim == "adamw_8bit":
        return rl.adamw_8bit(groups, **adam)
    return torch.optim.AdamW(groups, fused=True, **adam)


@torch.no_grad()
def evaluate(
    objective: Loss, valid: Rows, tokenizer: Any, args: Args, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, str]]]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    rank, world = rl.rank_and_world()
    objective.eval()
    total, start_id = torch.zeros((), device=device), objective.model.generation_config.decoder_start_token_id
    outputs: dict[int, str] = {}
    batches = rl.eval_rows(
        valid["input_ids"].lengths(), max_rows=args.per_device_eval_batch_size, rank=rank, world=world
    )
    for rows in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            total += objective(translation.pack_pairs(valid, rows, start_id=start_id).to(device))
            if args.predict_with_generate:
                sources = [valid["input_ids"][row] for row in rows]
                generated = objective.generate(sources, synced_gpus=args.fsdp and world > 1)
                outputs.update(zip(rows, tokenizer.batch_decode(generated, skip_special_tokens=True), strict=False))
    objective.train()

    metrics = {"eval_loss": rl.sum_over_ranks(total)[0] / int(valid["labels"].lengths().sum())}
    texts = [text.strip() for text in rl.gather_in_order(outputs)]
    if texts:
        metrics |= translation.text_metrics(texts, [*valid["target"]], args.tgt_lang)
        metrics |= translation.rouge(texts, [*valid["target"]]) if args.rouge else {}
    return metrics, [
        {"source": valid["source"][row], "reference": valid["target"][row], "prediction": text}
        for row, text in enumerate(texts)
    ]


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, max_length = load_data(args)
    if args.preview:
        return translation.preview(train or valid, tokenizer)
    data = train or valid
    rl.say(f"{world} x {device.type}, {dtype}. First pair: {data['source'][0][:60]} -> {data['target'][0][:60]}")
    metric_names = ["eval_loss", *(translation.text_metric_names() if args.predict_with_generate else [])]
    metric_names += translation.ROUGE_METRICS * args.rouge
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metric_names)

    model = load_model(args, tokenizer, max_length)
    run.add_lora(model, args, device, dtype)  # only with --lora_r
    packed = use_row_attention(model)
    objective = Loss(model, args.label_smoothing_factor)
    run.apply_model_flags(model, args)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = build_optimizer(rl.decay_param_groups(objective, args.weight_decay), model, args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        rl.load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        rl.load_checkpoint(plan.checkpoint, model)

    target_counts = data["labels"].lengths()
    batches = rl.step_batches(
        data["input_ids"].lengths() + target_counts,
        partial(translation.pack_pairs, data, start_id=model.generation_config.decoder_start_token_id),
        range(plan.start, plan.total),
        batch_size=plan.batch_size,
        max_rows=args.per_device_train_batch_size,
        seed=args.seed,
        rank=rank,
        world=world,
        device=device,
        packed=packed,
        workers=args.dataloader_num_workers,
    )
    stop_requested = rl.watch_signals()
    metrics: dict[str, float] = {}
    predictions: list[dict[str, str]] = []
    if plan.eval_first:
        log.evaluation(0, evaluate(objective, valid, tokenizer, args, device, dtype)[0])

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        targets = int(target_counts[rows].sum())  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(batch)
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=len(batch.targets), rows=len(batch.rows), batch=batch)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        broken, signalled = rl.any_rank(~norm.isfinite(), stop_requested())  # the step's only host read
        done = step + 1
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        log.advance()
        if broken or run.due(done, args.logging_steps, plan.total):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        log.skips = rl.count_skip(log.skips, done, scaler.get_scale()) if broken else 0
        scaler.update()
        metrics = {}
        if run.due(done, plan.eval_every, plan.total):
            metrics, predictions = evaluate(objective, valid, tokenizer, args, device, dtype)
            log.evaluation(done, metrics)
        score = run.best_score(args, metrics)  # any checkpoint that has one may turn out to be the best
        stop = signalled or (done == args.stop_after_step and done < plan.total)
        if stop or score is not None or run.due(done, plan.save_every, plan.total):
            options = {"state": state, "tokenizer": tokenizer, "settings": plan.settings, "keep": args.save_total_limit}
            options["background"] = args.save_in_background
            rl.save_checkpoint(plan.output_dir, done, model, optimizer, score=score, **options)
        if stop:
            log.close()
            raise run.stop_run(plan, done, signalled=signalled)

    went_back = run.restore_best(plan, model)
    if args.do_train:
        run.export_model(plan, model, tokenizer)
    if valid and args.do_eval and (went_back or not metrics):
        metrics, predictions = evaluate(objective, valid, tokenizer, args, device, dtype)
        log.evaluation(plan.total, metrics)
    log.close()
    for row in predictions[:: len(predictions) // 8 + 1]:
        rl.say(f"{row['source'][:100]}\n  model:     {row['prediction'][:100]}\n  reference: {row['reference'][:100]}")
    run.finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
