"""Label each token, from character spans or from one tag for each word.

torchrun recipes/tag_tokens.py
torchrun recipes/tag_tokens.py --model_name_or_path google-bert/bert-base-cased --data_path spans.csv
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from transformers import AutoModelForTokenClassification

from rawloop import (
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
from rawloop.data.cache import Rows
from rawloop.distributed import gather_in_order, rank_and_world, sum_over_ranks
from rawloop.errors import say
from rawloop.precision import count_skip
from rawloop.run.log import Log
from rawloop.run.models import apply_model_flags, build_optimizer, new_or_pretrained
from rawloop.run.outputs import clean_exit, export_model, finish_run, restore_best, stop_run
from rawloop.run.plan import best_score, due, plan_run
from rawloop.run.settings import flag, parse_settings
from rawloop.tasks import tagging
from rawloop.tasks.labelling import LabelLoss


@dataclass
class Args(tagging.TaggingFlags):
    objective: Literal["tag_tokens"] = flag("tag_tokens", "Lets a preset say which recipe it is for.")


@torch.no_grad()
def evaluate(
    summed_loss: LabelLoss, valid: Rows, args: Args, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    rank, world = rank_and_world()
    batches = eval_rows(valid["input_ids"].lengths(), max_rows=args.per_device_eval_batch_size, rank=rank, world=world)
    summed_loss.eval()
    total = torch.zeros((), device=device)
    outputs: dict[int, list[int]] = {}
    for rows in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss, logits = summed_loss(to_device(summed_loss.collate(valid, rows), device))
        total += loss
        classes = logits.argmax(-1).cpu().split([len(valid["ranges"][row]) // 2 for row in rows])
        outputs.update((row, classes[at].tolist()) for at, row in enumerate(rows))
    summed_loss.train()

    mean_loss = sum_over_ranks(total)[0] / summed_loss.weight(valid, range(len(valid)))
    metrics, predictions = tagging.score(valid, gather_in_order(outputs), summed_loss.model.config)
    return {"eval_loss": mean_loss, **metrics}, predictions


def main(args: Args) -> None:
    rank, world, device = ddp_setup(timeout=args.ddp_timeout)
    dtype = autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = tagging.load_data(args)
    data = train or valid
    if args.preview:
        return tagging.preview(data, tokenizer, config)
    say(f"{world} x {device.type}, {dtype}")
    plan = plan_run(args, __file__, train=train, valid=valid, metrics=tagging.METRICS)

    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    model = new_or_pretrained(AutoModelForTokenClassification, args, config, has_checkpoint=bool(plan.checkpoint))
    summed_loss = LabelLoss(model, args.class_weights)
    apply_model_flags(model, args)
    net = shard(summed_loss, device) if args.fsdp else replicate(summed_loss, device)  # FSDP2 or DDP
    optimizer = build_optimizer(decay_param_groups(model, args.weight_decay), args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = Log(args, plan)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        load_checkpoint(plan.checkpoint, model)

    batches = step_batches(
        data["input_ids"].lengths(),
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
    predictions: list[dict[str, Any]] = []

    for step, rows, micro_batches in batches:
        seed_step(args.seed, step, rank)
        targets = summed_loss.weight(data, rows)  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss, _ = net(batch)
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
        optimizer.zero_grad(set_to_none=device.type != "cpu")  # there, fresh memory costs more than zeroing

        log.advance()
        if broken or due(done, args.logging_steps, plan.total):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        skipped = count_skip(skipped, done, scaler.get_scale()) if broken else 0
        scaler.update()
        metrics = {}
        if due(done, plan.eval_every, plan.total):
            metrics, predictions = evaluate(summed_loss, valid, args, device, dtype)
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
        metrics, predictions = evaluate(summed_loss, valid, args, device, dtype)
        log.evaluation(plan.total, metrics)
    log.close()
    finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with clean_exit():
        main(parse_settings(Args))
