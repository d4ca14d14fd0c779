"""Train a causal language model on text, token numbers, prompts and completions, or chats.

torchrun recipes/causal_lm.py
torchrun recipes/causal_lm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --data_path chats.jsonl
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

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
    hidden_and_router_loss,
    lm_data,
    may_skip_weights,
    output_head,
    sample_continuations,
    sample_replies,
    use_row_attention,
)


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, run.SampleFlags, lm_data.LanguageDataFlags, run.TrainingFlags):
    objective: Literal["causal_lm"] = flag("causal_lm", "Lets a preset say which recipe it is for.")


class Loss(nn.Module):
    """One micro-batch's summed loss; in evaluation, each row's. Change what is trained here."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.head = model, output_head(model)

    def forward(self, batch: rl.Packed) -> Tensor:
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none")

        if self.training:
            return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss
        return rl.sum_by_row(rl.map_logits(loss_of, hidden, self.head), batch)

    def generate(self, prompts: list[list[int]], **options: Any) -> list[list[int]]:
        return sample_continuations(self.model, prompts, **options)


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, tokenizer: Any, args: Args, device: Any, dtype: Any) -> tuple[Any, ...]:
    """Return the metrics, the predictions in input order, and a few samples. Every rank must call it."""
    generate, stops = partial(objective.generate, synced=args.fsdp), objective.model.generation_config.eos_token_id
    losses: dict[int, float] = {}
    objective.eval()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        for rows in run.eval_batches(args, valid["input_ids"].lengths()):
            losses.update(zip(rows, objective(rl.pack(valid, rows).to(device)).tolist(), strict=True))
        samples = sample_replies(generate, valid, tokenizer, stops=stops, **args.sampling())
    objective.train()
    metrics, predictions = lm_data.score(rl.gather_in_order(losses), valid["targets"].scalars().tolist())
    return metrics, predictions, samples


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = lm_data.load_data(args)
    data = train or valid
    if args.preview:
        return lm_data.preview(data, tokenizer)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=lm_data.METRICS)

    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    packed = use_row_attention(model)
    objective = Loss(model)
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

    tokens, target_counts, collate = data["input_ids"], data["targets"].scalars(), partial(rl.pack, data)
    batches = run.planned_batches(args, plan, tokens.lengths(), collate, device, packed=packed, tokens=tokens)
    validate = partial(evaluate, objective, valid, tokenizer, args, device, dtype)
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
