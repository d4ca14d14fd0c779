"""Train a reward model: one score for a prompt and an answer, higher for the chosen answer than for the rejected one.

torchrun recipes/reward_model.py
torchrun recipes/reward_model.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path pairs.jsonl
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import label_logits, may_skip_weights, preferences, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, preferences.PreferenceFlags):
    USUAL_RATES = (1e-4, 1e-3)
    learning_rate: float = flag(None, "The peak rate. By default 1e-4; with LoRA 1e-3.", fixed=True, low=0)


class Loss(nn.Module):
    """Each pair's Bradley-Terry loss, and its margin. Change what is trained here."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: rl.Packed) -> tuple[Tensor, Tensor]:
        # The model's own head gives the scores.
        chosen, rejected = label_logits(self.model, batch).view(-1, 2).unbind(1)
        return -F.logsigmoid(chosen - rejected), chosen - rejected


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, args: Args, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    outputs: dict[int, list[float]] = {}
    objective.eval()
    for rows in run.eval_batches(args, preferences.pair_sizes(valid, objective.model)):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            results = objective(preferences.pack_pairs(valid, rows, one_target=True).to(device))
        outputs.update(zip(rows, torch.stack(results, dim=1).tolist(), strict=True))
    objective.train()
    return preferences.score(rl.gather_in_order(outputs))


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = preferences.load_data(args)
    data = train or valid
    if args.preview:
        return preferences.preview(data, tokenizer)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=preferences.METRICS)
    run.refuse_router_loss(config, plan)  # transformers computes none for a classifier

    preferences.as_reward_model(config, tokenizer)
    model = run.load_model(AutoModelForSequenceClassification, args, plan, config, tokenizer, device, dtype)
    packed = use_row_attention(model)
    objective = Loss(model)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)

    tokens, collate = data["input_ids"], partial(preferences.pack_pairs, data, one_target=True)
    sizes = preferences.pair_sizes(data, model)
    batches = run.planned_batches(args, plan, sizes, collate, device, packed=packed, tokens=tokens)
    validate = partial(evaluate, objective, valid, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    losses, margins = net(batch)
                # The step's loss is the mean over all its pairs. Ranks average their gradients, so shares must add up.
                scaler.scale(losses.sum() * world / len(rows)).backward()
            terms = {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
            log.add(losses.sum(), targets=len(losses), rows=len(losses), batch=batch, **terms)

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
