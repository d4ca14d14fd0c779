"""Distil a language model: train a student on a teacher's whole distribution, on any data that causal_lm.py reads.

torchrun recipes/distill.py
torchrun recipes/distill.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path chats.jsonl \\
    --teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import distillation, hidden_and_router_loss, lm_data, may_skip_weights, output_head, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, distillation.TeacherFlags, run.TrainingFlags):
    temperature: float = flag(1.0, "Divides both models' logits in the loss.", fixed=True, low=1e-3)


class Loss(nn.Module):
    """One micro-batch's summed loss; in evaluation, each row's sum of each metric. Change what is trained here."""

    def __init__(self, model: Any, teacher: distillation.Teacher, temperature: float) -> None:
        super().__init__()
        self.model, self.head, self.teacher, self.temperature = model, output_head(model), teacher, temperature

    def forward(self, batch: rl.Packed) -> Tensor:
        teacher_logits = self.teacher(batch)  # a function of a slice of the targets
        tokens = self.teacher.tokens  # rows of a head beyond these are only padding
        hidden, router_loss = hidden_and_router_loss(self.model, batch)  # only a mixture of experts has the second

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            student = F.log_softmax(logits[:, :tokens] / self.temperature, -1)
            teacher = F.log_softmax(teacher_logits(part) / self.temperature, -1)
            kl = (teacher.exp() * (teacher - student)).sum(-1)
            return self.temperature**2 * kl  # the square keeps the gradient's size as the temperature changes

        def metrics_of(logits: Tensor, part: slice) -> Tensor:  # all but the first are at temperature 1
            student, teacher = logits[:, :tokens].log_softmax(-1), teacher_logits(part).log_softmax(-1)
            kl = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
            own_loss = F.cross_entropy(logits, batch.targets[part], reduction="none")
            return torch.stack([loss_of(logits, part), kl, own_loss, student.argmax(-1) == teacher.argmax(-1)], 1)

        if self.training:
            return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss
        return rl.sum_by_row(rl.map_logits(metrics_of, hidden, self.head), batch)


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, args: Args, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    sums: dict[int, list[float]] = {}
    objective.eval()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        for rows in run.eval_batches(args, valid["input_ids"].lengths()):
            sums.update(zip(rows, objective(rl.pack(valid, rows).to(device)).tolist(), strict=True))
    objective.train()
    return distillation.score(rl.gather_in_order(sums), valid["targets"].scalars().tolist())


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = lm_data.load_data(args)
    data = train or valid
    if args.preview:
        return lm_data.preview(data, tokenizer)
    distillation.check_teacher(args, tokenizer, config, train, valid)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=distillation.METRICS)

    teacher = distillation.load_teacher(args, tokenizer, config, dtype)
    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    packed = use_row_attention(model) and teacher.packed
    objective = Loss(model, teacher, args.temperature)  # FSDP shards both models; only `model` is saved
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)

    tokens, target_counts, collate = data["input_ids"], data["targets"].scalars(), partial(rl.pack, data)
    batches = run.planned_batches(args, plan, tokens.lengths(), collate, device, packed=packed, tokens=tokens)
    validate = partial(evaluate, objective, valid, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        targets = target_counts[rows].sum().item()  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(batch)
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=len(batch.targets), rows=len(batch.rows), batch=batch)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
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
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        if problem := log.record_step(done, norm, skipped=broken, scaler=scaler):
            raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        scaler.update()
        if plan.evaluates_at(done):
            log.evaluation(done, *validate())
        stop = signalled or plan.stops_at(done)
        if stop or plan.saves_at(done):
            run.save(plan, done, model, optimizer, state, tokenizer)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model)
    run.export_model(plan, model, tokenizer)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
