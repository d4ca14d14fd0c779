"""Fine-tune a Wan image-to-video transformer by flow matching, optionally steered by point trajectories.

torchrun recipes/video_diffusion.py
torchrun --nproc-per-node 8 recipes/video_diffusion.py --config wan2.2-ti2v-5b --fsdp --data_path clips.csv
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

import rawloop as rl
from rawloop import run, video
from rawloop.data.cache import Rows
from rawloop.precision import has_bf16
from rawloop.run import flag
from rawloop.samples import shapes

EVAL_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # before the shift


@dataclass
class Args(run.LoraFlags, run.LoopFlags, video.VideoFlags):
    objective: Literal["video_diffusion"] = flag("video_diffusion", "Lets a preset say which recipe it is for.")


def parse_args(argv: list[str]) -> Args:
    args = run.parse_settings(Args, argv)
    return args if args.model_name_or_path else run.parse_settings(Args, ["--config", "wan_shapes", *argv])


class Loss(nn.Module):
    """Each clip's flow-matching error: the mean square over its noisy frames. Change what is trained here."""

    def __init__(self, model: Any, shift: float, timesteps: int) -> None:
        super().__init__()
        self.model, self.shift, self.timesteps = model, shift, timesteps

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        clean, noise = batch["latents"], batch["noise"]  # [clips, channels, frames, height, width]
        level = batch["level"].view(-1, 1, 1, 1, 1)
        sigma = self.shift * level / (1 + (self.shift - 1) * level)
        # As in sampling, the first frame is given clean.
        sigmas = torch.cat([torch.zeros_like(sigma), sigma.expand(-1, -1, clean.shape[2] - 1, -1, -1)], dim=2)
        noisy = (1 - sigmas) * clean + sigmas * noise
        velocity = video.predict_velocity(self.model, noisy, sigmas, batch, self.timesteps)
        return (velocity - (noise - clean))[:, :, 1:].square().flatten(1).mean(1)

    def generate(self, *inputs: Any, **options: Any) -> np.ndarray:
        return video.generate_clip(self.model, *inputs, **options)


@torch.no_grad()
def evaluate(
    objective: Loss, valid: Rows, form: Any, encoders: Any, cache: Path | None, max_rows: int, dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the mean loss at fixed levels and noise, and each clip's, in input order. Every rank must call it."""
    (rank, world), device = rl.rank_and_world(), objective.model.device
    outputs: dict[int, list[float]] = {}
    objective.eval()
    for rows in rl.eval_rows(np.ones(len(valid)), max_rows=max_rows, rank=rank, world=world):
        # A short rank runs a filler.
        draws = [video.fixed_draw(row, form.fewest_frames, form.stride) for row in rows or [0]]
        read = [video.read_clip(valid, draw, form, cache) for draw in draws]
        encoded = [video.encode_clip(clip, encoders, form.text_length) for clip in read]
        losses = []
        for level in EVAL_LEVELS:
            batch = video.collate(encoded, [replace(draw, level=level) for draw in draws], device)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                losses.append(objective(batch))
        outputs.update(zip(rows, torch.stack(losses, dim=1).tolist(), strict=False))
    objective.train()
    by_level = np.array(rl.gather_in_order(outputs))
    return {"eval_loss": float(by_level.mean())}, [
        {"video_path": valid["path"][row], "loss": float(losses.mean()), "loss_by_level": losses.tolist()}
        for row, losses in enumerate(by_level)
    ]


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    if args.mixed_precision == "bf16" and not has_bf16(device):
        raise rl.UsageError(
            f"This {device.type} has no bf16. Use --mixed_precision {'no' if device.type == 'cpu' else 'fp16'}."
        )
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    if args.model_name_or_path is None:
        pipeline, clips, eval_clips = shapes.build_sample()
        args = replace(args, model_name_or_path=pipeline, data_path=clips, eval_data_path=eval_clips)
    rules = video.read_rules(args)
    train, valid = video.load_data(args)
    data, form = train or valid, video.clip_format(args, rules)
    if args.preview:
        return video.preview(data, form)
    rl.say(f"{world} x {device.type}, {dtype}, {'with' if args.use_trajectories else 'without'} trajectories")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=["eval_loss"])

    cache = (
        video.fill_cache([*filter(None, [train, valid])], args, rules, device, dtype) if args.cache_latents else None
    )
    encoders = None if cache else video.load_encoders(args, device, dtype)
    model = video.load_transformer(args, rules)
    run.add_lora(model, args, device, dtype, plan=plan)  # only with --lora_r
    objective = Loss(model, rules.shift, rules.timesteps)
    run.apply_model_flags(model, args)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=False)  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, tensorboard_folder=args.logging_name)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)

    def prepare(step: int) -> tuple[int, list[tuple[list[Any], list[dict[str, Any]], int]]]:
        draws = video.step_draws(  # for all ranks, so their number cannot matter
            step,
            data,
            form,
            batch_size=plan.batch_size,
            seed=args.seed,
            levels=args.train_sampling_steps,
            faster_chance=args.faster_motion_prob,
            blank_caption_chance=args.text_mask_ratio,
            blank_image_chance=args.noised_image_dropout,
        )
        cut: dict[str, Any] = {"rank": rank, "world": world, "max_rows": args.per_device_train_batch_size}
        micro_batches = []
        for places in rl.cut_step([*range(len(draws))], np.ones(len(draws)), packed=True, device=device, **cut):
            mine = [draws[place] for place in places or [0]]  # a short rank runs a filler
            micro_batches.append((mine, [video.read_clip(data, draw, form, cache) for draw in mine], len(places)))
        return step, micro_batches

    def validate(done: int) -> None:
        log.evaluation(done, *evaluate(objective, valid, form, encoders, cache, args.per_device_eval_batch_size, dtype))
        if args.num_samples:
            folder = plan.output_dir / "validation" / f"step-{done}"
            pipeline = encoders or video.load_encoders(args, device, dtype, text=False)
            options: Any = {"count": args.num_samples, "dtype": dtype, "guidance_scale": args.guidance_scale}
            options["num_inference_steps"] = args.num_inference_steps
            objective.eval()
            video.write_samples(folder, objective.generate, valid, form, pipeline, cache, **options)
            objective.train()

    stop_requested = rl.watch_signals()
    peak = args.learning_rate * (plan.batch_size if args.scale_lr else 1)
    if plan.eval_first or (plan.eval_every and plan.start == 0 and args.first_iter_validation):
        validate(0)
        log.restart_clock()

    for step, micro_batches in rl.prefetch(prepare, range(plan.start, plan.total), args.dataloader_num_workers):
        rl.seed_step(args.seed, step, rank)
        for index, (draws, read, real) in enumerate(micro_batches, 1):
            batch = video.collate([video.encode_clip(clip, encoders, form.text_length) for clip in read], draws, device)
            with rl.sync_gradients(net, index == len(micro_batches)):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(batch)[:real].sum()  # a step's clips are equally long, so each is one target
                scaler.scale(loss * world / plan.batch_size).backward()  # ranks average gradients; shares must add up
            log.add(loss, targets=real, rows=real)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=peak, warmup=plan.warmup, total=plan.total, **args.schedule())
        alarms = rl.stack_scalars(~norm.isfinite(), stop_requested())
        dist.all_reduce(alarms, dist.ReduceOp.MAX)  # every rank must skip, or stop, at the same step
        broken, signalled = alarms.bool().tolist()  # the step's only host read
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        done = step + 1
        if broken or plan.logs_at(done):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        if problem := log.record_step(done, norm, skipped=broken, scaler=scaler):
            raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        scaler.update()
        if plan.evaluates_at(done):
            validate(done)
        stop = signalled or plan.stops_at(done)
        if stop or plan.saves_at(done):
            run.save(plan, done, model, optimizer, state)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model)
    run.export_model(plan, model)
    if went_back or plan.eval_last:
        validate(plan.total)
    run.finish(plan, log)
    if valid and args.do_eval and args.num_samples:
        rl.say(f"Sampled clips are in {plan.output_dir / 'validation'}")


if __name__ == "__main__":
    with run.clean_exit():
        main(parse_args(sys.argv[1:]))
