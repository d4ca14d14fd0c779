"""Train a model that reads images and text, on a mix of datasets, with any of its parts frozen.

torchrun recipes/vision_language.py
torchrun recipes/vision_language.py --config stage.yaml --options datasets.vqa.weight=3 run.learning_rate=1e-5
"""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch.distributed.fsdp import register_fsdp_forward_method

from rawloop import (
    any_rank,
    autocast_dtype,
    clip_gradients,
    ddp_setup,
    load_checkpoint,
    mixed_rows,
    replicate,
    save_checkpoint,
    seed_step,
    set_lr,
    shard,
    sync_gradients,
    warmup_schedule,
    watch_signals,
)
from rawloop.batches import Batch, ahead, to_device
from rawloop.distributed import gather_in_order, rank_and_world, sum_over_ranks
from rawloop.errors import say
from rawloop.precision import count_skip
from rawloop.run.log import Log
from rawloop.run.models import apply_model_flags, build_optimizer
from rawloop.run.outputs import clean_exit, export_model, finish_run, restore_best, stop_run
from rawloop.run.plan import best_score, due, plan_run
from rawloop.run.sections import parse_sections
from rawloop.run.settings import flag
from rawloop.tasks import vision_language, vision_mix
from rawloop.tasks.vision_flags import MODEL_SECTION, DatasetFlags, VisionFlags
from rawloop.tasks.vision_language import VisionLoss
from rawloop.tasks.vision_mix import Mix, Tally


@dataclass
class Args(VisionFlags):
    objective: Literal["vision_language"] = flag("vision_language", "Lets a preset say which recipe it is for.")


def time_data_path(train: Mix, processor: Any, args: Args, device: torch.device) -> None:
    """Read and collate steps as training would, and say how fast. Every rank must call it."""
    (rank, world), max_rows, steps = rank_and_world(), args.per_device_train_batch_size, args.max_steps or 20
    batch_size = args.global_batch_size or max_rows * args.gradient_accumulation_steps * world

    def prepare(step: int) -> list[Batch]:
        rows = mixed_rows(step, sizes=train.sizes, weights=train.weights, batch_size=batch_size, seed=args.seed)
        pieces = train.cut(rows, rank=rank, world=world, max_rows=max_rows, device=device, packs_text=False)
        return [vision_language.collate(train, piece, processor, seed=args.seed, step=step) for piece, _ in pieces]

    start = time.perf_counter()
    for _ in ahead(prepare, range(steps), args.dataloader_num_workers):
        any_rank(False)  # a step takes as long as its slowest rank
    rate = steps * batch_size / (time.perf_counter() - start)
    say(f"train: {train.summary()}\nWith no model: {rate:.1f} rows a second, over {steps} steps of {batch_size}")


@torch.no_grad()
def evaluate(
    summed_loss: VisionLoss, valid: Mix, args: Args, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    rank, world = rank_and_world()
    max_rows = 1 if args.own_model else args.per_device_eval_batch_size  # its loss is one sum for the batch
    outputs: dict[int, list[float]] = {}
    summed_loss.eval()
    for rows, real in valid.eval_pieces(rank=rank, world=world, max_rows=max_rows):
        batch = to_device(summed_loss.collate(valid, rows), device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            results = summed_loss(batch).tolist()
        for row, result in zip(rows, results, strict=True) if real else ():
            outputs[row] = [*result, int(valid.targets[row]) or batch["targets"]]
    summed_loss.train()
    return vision_language.score(valid, gather_in_order(outputs), args)


def main(args: Args) -> None:
    rank, world, device = ddp_setup(timeout=args.ddp_timeout)
    dtype = autocast_dtype(args.mixed_precision, device)
    say(args.describe())
    train, valid, processor, config = vision_mix.load_data(args)
    data = train or valid
    if args.preview:
        return vision_mix.preview(data, processor)
    if args.no_model:
        return time_data_path(data, processor, args, device)
    say(f"{world} x {device.type}, {dtype}")
    plan = plan_run(args, __file__, train=train, valid=valid, metrics=vision_language.metric_names(valid, args))

    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    model = vision_language.load_model(args, config, processor)
    summed_loss = VisionLoss(model, processor, stock=not args.own_model)
    apply_model_flags(model, args)
    net = shard(summed_loss, device) if args.fsdp else replicate(summed_loss, device)  # FSDP2 or DDP
    if args.fsdp:
        register_fsdp_forward_method(net, "generate")
    optimizer = build_optimizer(vision_language.param_groups(model, args), args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log, tally = Log(args, plan), Tally(data)
    state: dict[str, Any] = {"scaler": scaler, "log": log, "tally": tally}
    if plan.checkpoint and args.do_train:
        load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        load_checkpoint(plan.checkpoint, model)

    def prepare(step: int) -> tuple[int, list[int], list[tuple[list[int], bool, Batch]]]:
        rows = mixed_rows(step, sizes=data.sizes, weights=data.weights, batch_size=plan.batch_size, seed=args.seed)
        max_rows = args.per_device_train_batch_size
        pieces = data.cut(rows, rank=rank, world=world, max_rows=max_rows, device=device, packs_text=summed_loss.packed)
        collate = partial(summed_loss.collate, data, seed=args.seed, step=step)
        return step, rows, [(mine, real, collate(mine)) for mine, real in pieces]

    stop_requested = watch_signals()
    skipped = 0
    metrics: dict[str, float] = {}
    predictions: list[dict[str, Any]] = []

    for step, rows, micro_batches in ahead(prepare, range(plan.start, plan.total), args.dataloader_num_workers):
        seed_step(args.seed, step, rank)
        by_source = np.bincount(data.source_of[rows], data.targets[rows], len(data.sizes))
        if data.has_own:  # only their collators know how many targets those rows have
            by_source = by_source + np.array(sum_over_ranks(*data.own_targets(micro_batches)))
        tally.add(rows, by_source.tolist())
        targets = by_source.sum() or 1  # over all ranks and micro-batches, so the cut cannot matter
        for index, (mine, real, batch) in enumerate(micro_batches, 1):
            with sync_gradients(net, index == len(micro_batches)):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(to_device(batch, device)) * real
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=batch["targets"] * real, rows=len(mine) * real)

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
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken, **tally.report())
        skipped = count_skip(skipped, done, scaler.get_scale()) if broken else 0
        scaler.update()
        metrics = {}
        if due(done, plan.eval_every, plan.total):
            metrics, predictions = evaluate(summed_loss, valid, args, device, dtype)
            log.evaluation(done, metrics)
            log.samples(done, vision_language.sample_answers(summed_loss, valid, args))
        score = best_score(args, metrics)  # any checkpoint that has one may turn out to be the best
        stop = signalled or (done == args.stop_after_step and done < plan.total)
        if stop or score is not None or due(done, plan.save_every, plan.total):
            options = {"state": state, "tokenizer": processor, "settings": plan.settings, "keep": args.save_total_limit}
            save_checkpoint(plan.output_dir, done, model, optimizer, score=score, **options)
        if stop:
            log.close()
            raise stop_run(plan, done, signalled=signalled)

    went_back = restore_best(plan, model)
    if args.do_train:
        export_model(plan, model, processor)
    if valid and args.do_eval and (went_back or not metrics):
        metrics, predictions = evaluate(summed_loss, valid, args, device, dtype)
        log.evaluation(plan.total, metrics)
        log.samples(plan.total, vision_language.sample_answers(summed_loss, valid, args))
    log.close()
    finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with clean_exit():
        main(parse_sections(Args, DatasetFlags, MODEL_SECTION))
