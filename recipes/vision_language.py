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
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

import rawloop as rl
from rawloop import run, vision
from rawloop.run import flag
from rawloop.text import hidden_and_router_loss, output_head, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, vision.VisionFlags):
    objective: Literal["vision_language"] = flag("vision_language", "Lets a preset say which recipe it is for.")


def time_data_path(train: vision.Mix, processor: Any, args: Args, device: torch.device) -> None:
    """Read and collate steps as training would, and say how fast. Every rank must call it."""
    (rank, world), max_rows, steps = rl.rank_and_world(), args.per_device_train_batch_size, args.max_steps or 20
    batch_size = args.global_batch_size or max_rows * args.gradient_accumulation_steps * world

    def prepare(step: int) -> list[Any]:
        rows = rl.mixed_rows(step, sizes=train.sizes, weights=train.weights, batch_size=batch_size, seed=args.seed)
        pieces = train.cut(rows, rank=rank, world=world, max_rows=max_rows, device=device, packs_text=False)
        return [vision.collate(train, piece, processor, seed=args.seed, step=step) for piece, _ in pieces]

    start = time.perf_counter()
    for _ in rl.prefetch(prepare, range(steps), args.dataloader_num_workers):
        rl.any_rank(False)  # a step takes as long as its slowest rank
    rate = steps * batch_size / (time.perf_counter() - start)
    rl.say(f"train: {train.summary()}\nWith no model: {rate:.1f} rows a second, over {steps} steps of {batch_size}")


class Loss(nn.Module):
    """One micro-batch's summed loss. Change what is trained here.

    In evaluation it returns, for each row, its summed loss and how many of its targets were not the likeliest token.
    """

    def __init__(self, model: Any, processor: Any, *, own_model: bool) -> None:
        super().__init__()
        self.model, self.processor, self.head = model, processor, None if own_model else output_head(model)

    def forward(self, batch: Any) -> Tensor:
        if self.head is None or not isinstance(batch, rl.Packed):  # your own model or collator brings its own loss
            output = self.model(**{name: batch[name] for name in batch["arguments"]})
            loss = output if isinstance(output, Tensor) else output.loss * batch["targets"]  # transformers' is a mean
            return loss if self.training else torch.stack([loss, torch.full_like(loss, torch.nan)])[None]
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none")

        def loss_and_errors(logits: Tensor, part: slice) -> Tensor:
            return torch.stack([loss_of(logits, part), (logits.argmax(-1) != batch.targets[part]).float()], dim=1)

        if self.training:
            return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss
        return rl.sum_by_row(rl.map_logits(loss_and_errors, hidden, self.head), batch)

    def generate(self, mix: vision.Mix, row: int, max_new_tokens: int) -> dict[str, str]:
        return vision.answer_row(self.model, self.processor, mix, row, max_new_tokens)


@torch.no_grad()
def evaluate(objective: Loss, valid: vision.Mix, args: Args, device: Any, dtype: Any) -> tuple[Any, ...]:
    """Return the metrics, the predictions in input order, and a few answers. Every rank must call it."""
    rank, world = rl.rank_and_world()
    max_rows = 1 if args.own_model else args.per_device_eval_batch_size  # its loss is one sum for the batch
    collate = vision.collate if args.own_model else vision.pack_mixed
    outputs: dict[int, list[float]] = {}
    objective.eval()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        for rows, real in valid.eval_pieces(rank=rank, world=world, max_rows=max_rows):
            batch: Any = rl.to_device(collate(valid, rows, objective.processor), device)
            results = objective(batch).tolist()
            for row, result in zip(rows, results, strict=True) if real else ():
                outputs[row] = [*result, int(valid.targets[row]) or batch["targets"]]
        count = 0 if args.own_model else args.num_samples
        answers = vision.sample_answers(objective.generate, valid, count=count, max_new_tokens=args.max_new_tokens)
    objective.train()
    return *vision.score(valid, rl.gather_in_order(outputs), own_model=bool(args.own_model)), answers


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    rl.say(args.describe())
    train, valid, processor, config = vision.load_data(args)
    data = train or valid
    if args.preview:
        return vision.preview(data, processor)
    if args.no_model:
        return time_data_path(data, processor, args, device)
    rl.say(f"{world} x {device.type}, {dtype}")
    metric_names = vision.metric_names(valid, own_model=bool(args.own_model))
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metric_names)

    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    model = vision.load_model(args, config, processor, has_checkpoint=bool(plan.checkpoint), **run.load_options(args))
    run.add_lora(model, args, device, dtype)  # only with --lora_r
    packed = not args.own_model and use_row_attention(model)  # rows with images stay padded
    objective = Loss(model, processor, own_model=bool(args.own_model))
    run.apply_model_flags(model, args)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device)  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(
        args, vision.param_groups(model, args.weight_decay, lr_scales=args.lr_scales), model
    )
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log, tally = run.Log(args, plan), vision.Tally(data)
    state: dict[str, Any] = {"scaler": scaler, "log": log, "tally": tally}
    run.resume(plan, model, optimizer, state)

    def prepare(step: int) -> tuple[int, list[int], list[tuple[list[int], bool, Any]]]:
        rows, max_rows = plan.rows_at(step), args.per_device_train_batch_size
        pieces = data.cut(rows, rank=rank, world=world, max_rows=max_rows, device=device, packs_text=packed)
        collate = vision.collate if args.own_model else vision.pack_mixed
        batches = [(mine, real, collate(data, mine, processor, seed=args.seed, step=step)) for mine, real in pieces]
        return step, rows, batches

    validate = partial(evaluate, objective, valid, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, rows, micro_batches in rl.prefetch(prepare, range(plan.start, plan.total), args.dataloader_num_workers):
        rl.seed_step(args.seed, step, rank)
        by_source = np.bincount(data.source_of[rows], data.targets[rows], len(data.sizes))
        if data.has_own:  # only their collators know how many targets those rows have
            by_source = by_source + np.array(rl.sum_over_ranks(*data.own_targets(micro_batches)))
        tally.add(rows, by_source.tolist())
        targets = by_source.sum() or 1  # over all ranks and micro-batches, so the cut cannot matter
        for index, (mine, real, batch) in enumerate(micro_batches, 1):
            with rl.sync_gradients(net, index == len(micro_batches)):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(rl.to_device(batch, device)) * real
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=(data.targets[mine].sum().item() or batch["targets"]) * real, rows=len(mine) * real)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(model.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        alarms = rl.stack_scalars(~norm.isfinite(), stop_requested())
        dist.all_reduce(alarms, dist.ReduceOp.MAX)  # every rank must skip, or stop, at the same step
        broken, signalled = alarms.bool().tolist()  # the step's only host read
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        done = step + 1
        if broken or plan.logs_at(done):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken, **tally.report())
        if problem := log.record_step(done, norm, skipped=broken, scaler=scaler):
            raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        scaler.update()
        if plan.evaluates_at(done):
            log.evaluation(done, *validate())
        stop = signalled or plan.stops_at(done)
        if stop or plan.saves_at(done):
            run.save(plan, done, model, optimizer, state, processor)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model)
    run.export_model(plan, model, processor)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_sections(Args, vision.DatasetFlags, vision.MODEL_SECTION))
