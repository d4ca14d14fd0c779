"""Fine-tune a Wan image-to-video transformer by flow matching, optionally steered by point trajectories.

torchrun recipes/video_diffusion.py
torchrun --nproc-per-node 8 recipes/video_diffusion.py --config wan2.2-ti2v-5b --data_path clips.csv
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.distributed.fsdp import register_fsdp_forward_method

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
    sync_gradients,
    warmup_schedule,
    watch_signals,
)
from rawloop.batches import ahead, cut_step, eval_rows
from rawloop.data.cache import Rows
from rawloop.distributed import gather_in_order, rank_and_world
from rawloop.errors import say
from rawloop.precision import count_skip, has_bf16
from rawloop.recipes.samples import shapes
from rawloop.run.log import Log
from rawloop.run.models import apply_model_flags, build_optimizer
from rawloop.run.outputs import clean_exit, export_model, finish_run, restore_best, stop_run
from rawloop.run.plan import best_score, due, plan_run
from rawloop.run.settings import flag, parse_settings
from rawloop.tasks import clips, wan
from rawloop.tasks.video_batches import collate, encode_clip, fill_cache, fixed_draw, read_clip, step_draws
from rawloop.tasks.video_flags import VideoFlags
from rawloop.tasks.video_samples import write_samples

EVAL_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # before the shift


@dataclass
class Args(VideoFlags):
    objective: Literal["video_diffusion"] = flag("video_diffusion", "Lets a preset say which recipe it is for.")


def parse_args(argv: list[str]) -> Args:
    args = parse_settings(Args, argv)
    return args if args.model_name_or_path else parse_settings(Args, ["--config", "wan_shapes", *argv])


@torch.no_grad()
def evaluate(
    flow_loss: wan.FlowLoss,
    valid: Rows,
    args: Args,
    encoders: Any,
    cache: Path | None,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the mean loss at fixed levels and noise, and each clip's, in input order. Every rank must call it."""
    rank, world = rank_and_world()
    outputs: dict[int, list[float]] = {}
    flow_loss.eval()
    for rows in eval_rows(np.ones(len(valid)), max_rows=args.per_device_eval_batch_size, rank=rank, world=world):
        draws = [fixed_draw(row, args) for row in rows or [0]]  # a short rank runs a filler
        encoded = [encode_clip(read_clip(valid, draw, args, flow_loss.rules, cache), encoders, args) for draw in draws]
        losses = []
        for level in EVAL_LEVELS:
            batch = collate(encoded, [replace(draw, level=level) for draw in draws], device)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                losses.append(flow_loss(batch))
        outputs.update(zip(rows, torch.stack(losses, dim=1).tolist(), strict=False))
    flow_loss.train()
    by_level = np.array(gather_in_order(outputs))
    return {"eval_loss": float(by_level.mean())}, [
        {"video_path": valid["path"][row], "loss": float(losses.mean()), "loss_by_level": losses.tolist()}
        for row, losses in enumerate(by_level)
    ]


def main(args: Args) -> None:
    rank, world, device = ddp_setup(timeout=args.ddp_timeout)
    if args.mixed_precision == "bf16" and not has_bf16(device):
        raise UsageError(
            f"This {device.type} has no bf16. Use --mixed_precision {'no' if device.type == 'cpu' else 'fp16'}."
        )
    dtype = autocast_dtype(args.mixed_precision, device)
    if args.allow_tf32 and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    if args.model_name_or_path is None:
        args.model_name_or_path, args.data_path, args.eval_data_path = shapes.build_sample()
    rules = wan.read_rules(args)
    train, valid = clips.load_data(args)
    data = train or valid
    if args.preview:
        return clips.preview(data, args)
    say(f"{world} x {device.type}, {dtype}, {'with' if args.use_trajectories else 'without'} trajectories")
    plan = plan_run(args, __file__, train=train, valid=valid, metrics=["eval_loss"])

    cache = fill_cache([*filter(None, [train, valid])], args, rules, device, dtype) if args.cache_latents else None
    encoders = None if cache else wan.load_encoders(args, device, dtype)
    model = wan.load_transformer(args, rules)
    flow_loss = wan.FlowLoss(model, rules)
    apply_model_flags(model, args)
    net = shard(flow_loss, device) if args.fsdp else replicate(flow_loss, device)  # FSDP2 or DDP
    if args.fsdp:
        register_fsdp_forward_method(net, "generate")
    optimizer = build_optimizer(decay_param_groups(model, args.weight_decay), args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = Log(args, plan, tensorboard_folder=args.logging_name)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        load_checkpoint(plan.checkpoint, model)

    def prepare(step: int) -> tuple[int, list[tuple[list[Any], list[dict[str, Any]], int]]]:
        draws = step_draws(step, data, plan.batch_size, args, rules)  # for all ranks, so their number cannot matter
        cut: dict[str, Any] = {"rank": rank, "world": world, "max_rows": args.per_device_train_batch_size}
        micro_batches = []
        for places in cut_step([*range(len(draws))], np.ones(len(draws)), packed=True, device=device, **cut):
            mine = [draws[place] for place in places or [0]]  # a short rank runs a filler
            micro_batches.append((mine, [read_clip(data, draw, args, rules, cache) for draw in mine], len(places)))
        return step, micro_batches

    def validate(done: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        metrics, predictions = evaluate(flow_loss, valid, args, encoders, cache, device, dtype)
        log.evaluation(done, metrics)
        folder = plan.output_dir / "validation" / f"step-{done}"
        write_samples(folder, flow_loss, valid, args, encoders, cache, device, dtype)
        return metrics, predictions

    stop_requested = watch_signals()
    peak = args.learning_rate * (plan.batch_size if args.scale_lr else 1)
    skipped = 0
    metrics: dict[str, float] = {}
    predictions: list[dict[str, Any]] = []
    if plan.eval_every and plan.start == 0 and args.first_iter_validation:
        validate(0)
        log.restart_clock()

    for step, micro_batches in ahead(prepare, range(plan.start, plan.total), args.dataloader_num_workers):
        seed_step(args.seed, step, rank)
        for index, (draws, read, real) in enumerate(micro_batches, 1):
            batch = collate([encode_clip(clip, encoders, args) for clip in read], draws, device)
            with sync_gradients(net, index == len(micro_batches)):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(batch)[:real].sum()  # a step's clips are equally long, so each is one target
                scaler.scale(loss * world / plan.batch_size).backward()  # ranks average gradients; shares must add up
            log.add(loss, targets=real, rows=real)

        scaler.unscale_(optimizer)
        norm = clip_gradients(model.parameters(), args.max_grad_norm)
        lr = warmup_schedule(step, peak=peak, warmup=plan.warmup, total=plan.total, kind=args.lr_scheduler_type)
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
            metrics, predictions = validate(done)
        score = best_score(args, metrics)  # any checkpoint that has one may turn out to be the best
        stop = signalled or (done == args.stop_after_step and done < plan.total)
        if stop or score is not None or due(done, plan.save_every, plan.total):
            options: dict[str, Any] = {"state": state, "settings": plan.settings, "keep": args.save_total_limit}
            save_checkpoint(plan.output_dir, done, model, optimizer, score=score, **options)
        if stop:
            log.close()
            raise stop_run(plan, done, signalled=signalled)

    went_back = restore_best(plan, model)
    if args.do_train:
        export_model(plan, model)
    if valid and args.do_eval and (went_back or not metrics):
        metrics, predictions = validate(plan.total)
    log.close()
    finish_run(plan, metrics, predictions)
    if metrics and args.num_samples:
        say(f"Sampled clips are in {plan.output_dir / 'validation'}")


if __name__ == "__main__":
    with clean_exit():
        main(parse_args(sys.argv[1:]))
