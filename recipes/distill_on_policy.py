"""Distil on policy: the student replies to prompts, and learns the teacher's distribution at each of its own tokens.

torchrun recipes/distill_on_policy.py
torchrun recipes/distill_on_policy.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct --data_path gsm8k.jsonl
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoModelForCausalLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import (
    distillation,
    hidden_and_router_loss,
    may_skip_weights,
    output_head,
    prompts,
    sample_groups,
    use_row_attention,
)


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, distillation.OnPolicyFlags):
    USUAL_RATES = (1e-5, 1e-3)
    learning_rate: float = flag(None, "The peak rate. By default 1e-5; with LoRA 1e-4.", fixed=True, low=0)
    max_new_tokens: int = flag(256, "The most tokens in a reply.", fixed=True, low=1)
    temperature: float = flag(1.0, "For sampling. The loss is at temperature 1.", fixed=True, low=1e-3)
    cache_gb: float | None = flag(None, "The sampler's cache. By default half of a GPU's free memory.", low=1e-6)


def parse_args(argv: list[str]) -> Args:
    args = run.parse_settings(Args, argv)
    has_data = args.data_path or args.eval_data_path or args.datasets
    return args if has_data else run.parse_settings(Args, ["--config", "distill-reviews", *argv])


class Loss(nn.Module):
    """One micro-batch's summed loss; in evaluation, each reply's. Change what is trained here."""

    def __init__(self, model: Any, teacher: distillation.Teacher, args: Args) -> None:
        super().__init__()
        self.model, self.head, self.teacher, self.args = model, output_head(model), teacher, args

    def forward(self, batch: rl.Packed) -> Tensor:
        teacher_logits = self.teacher(batch)  # a function of a slice of the targets
        tokens = self.teacher.tokens  # rows of a head beyond these are only padding
        hidden, router_loss = hidden_and_router_loss(self.model, batch)  # only a mixture of experts has the second

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            student, teacher = F.log_softmax(logits[:, :tokens], -1), F.log_softmax(teacher_logits(part), -1)
            return (student.exp() * (student - teacher)).sum(-1)  # the reverse KL

        if self.training:
            return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss
        return rl.sum_by_row(rl.map_logits(loss_of, hidden, self.head), batch)

    def generate(self, starts: list[Any], seeds: list[list[int]]) -> list[list[int]]:
        """Return one reply for each prompt. A draw of a padding row ends its reply, as the teacher may lack the row."""
        padding = range(self.teacher.tokens, self.model.config.get_text_config().vocab_size)
        options: Any = {"max_new_tokens": self.args.max_new_tokens, "temperature": self.args.temperature}
        options |= {"stop_tokens": padding, "synced": self.args.fsdp, "cache_gb": self.args.cache_gb}
        return [reply for (reply,) in sample_groups(self.model, starts, seeds, count=1, **options)]


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    room = args.max_new_tokens
    train, valid, tokenizer, config = prompts.load_data(args, max_new_tokens=room, sample=distillation.sample_prompts)
    data = train or valid
    if args.preview:
        return prompts.preview(data, tokenizer)
    distillation.check_teacher(args, tokenizer, config, train, valid, max_new_tokens=room)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=["eval_kl", "eval_length"])

    teacher = distillation.load_teacher(args, tokenizer, config, dtype)
    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    packed = use_row_attention(model) and teacher.packed
    objective = Loss(model, teacher, args)  # FSDP shards both models; only `model` is saved
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)
    cutting: Any = {"rank": rank, "world": world, "device": device, "packed": packed, **run.ceilings(args)}

    def sample(data: Rows, rows: list[int], step: int) -> tuple[list[Any], list[list[int]], np.ndarray]:
        """Return each row's prompt, its reply and the length of both together, on every rank."""
        starts, places = [data["input_ids"][row] for row in rows], range(rank, len(rows), world)
        seeds = [[args.seed, step, rows[place]] for place in places]  # so that the layout cannot change a draw
        objective.eval()
        with autocast():
            drawn = objective.generate(starts[rank::world], seeds)
        objective.train()
        replies = rl.gather_in_order(dict(zip(places, drawn, strict=True)))
        return starts, replies, np.add([*map(len, starts)], [*map(len, replies)])

    def pack(starts: list[Any], replies: list[list[int]], part: list[int]) -> rl.Packed:
        return rl.pack_continuations([starts[at] for at in part], [[replies[at]] for at in part], part).to(device)

    def evaluate() -> tuple[Any, Any]:
        starts, replies, lengths = sample(valid, [*range(len(valid))], 0)  # with the same random numbers each time
        sums: dict[int, float] = {}
        objective.eval()
        with torch.no_grad(), autocast():
            for part in run.eval_batches(args, lengths):
                sums.update(zip(part, objective(pack(starts, replies, part)).tolist(), strict=True))
        objective.train()
        return distillation.score_replies(rl.gather_in_order(sums), starts, replies, tokenizer)

    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *evaluate())

    for step in range(plan.start, plan.total):
        rl.seed_step(args.seed, step, rank)
        log.begin("sampling")
        starts, replies, lengths = sample(data, plan.rows_at(step), step)
        log.begin("training")
        targets = sum(map(len, replies))  # over all ranks and micro-batches, so the cut cannot matter
        parts = rl.cut_step([*range(len(replies))], lengths, **cutting)
        for part in parts:
            batch = pack(starts, replies, part)
            with rl.sync_gradients(net, part is parts[-1]):
                with autocast():
                    loss = net(batch)
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=len(batch.targets), rows=len(part), batch=batch)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        alarms = rl.stack_scalars(~norm.isfinite(), stop_requested())
        dist.all_reduce(alarms, dist.ReduceOp.MAX)  # every rank must skip, or stop, at the same step
        broken, signalled = alarms.bool().tolist()
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        done = step + 1
        if broken or plan.logs_at(done):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
            log.samples(done, distillation.as_texts(starts[:4], replies[:4], tokenizer))
        if problem := log.record_step(done, norm, skipped=broken, scaler=scaler):
            raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        scaler.update()
        if plan.evaluates_at(done):
            log.evaluation(done, *evaluate())
        stop = signalled or plan.stops_at(done)
        if stop or plan.saves_at(done):
            run.save(plan, done, model, optimizer, state, tokenizer)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model)
    run.export_model(plan, model, tokenizer)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *evaluate())
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(parse_args(sys.argv[1:]))
