"""Tune a language model on pairs of a chosen and a rejected answer, with DPO, IPO or SimPO.

torchrun recipes/dpo.py
torchrun recipes/dpo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path pairs.jsonl --lora_r 16
"""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import (
    hidden_and_router_loss,
    may_skip_weights,
    output_head,
    preferences,
    use_row_attention,
)
from rawloop.text.reference import choose_reference


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, preferences.PreferenceFlags):
    USUAL_RATES = (1e-6, 1e-3)
    learning_rate: float = flag(None, "The peak rate. By default 1e-6; with LoRA 1e-5.", fixed=True, low=0)
    loss_type: Literal["sigmoid", "ipo", "simpo"] = flag("sigmoid", "sigmoid is DPO's own.", fixed=True)
    beta: float = flag(None, "Scales the margin. By default 0.1, or 2 for simpo.", fixed=True, low=1e-9)
    simpo_gamma: float = flag(0.5, "The margin that simpo asks for.", fixed=True)
    ref_model_name_or_path: str | None = flag(None, "The reference. By default the model as it starts.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.beta = self.beta or (2.0 if self.loss_type == "simpo" else 0.1)
        unused = "ref_model_name_or_path" if self.loss_type == "simpo" else "simpo_gamma"
        run.refuse_unused(self, f"with --loss_type {self.loss_type}", unused)


class Loss(nn.Module):
    """Each pair's loss and margin; without a reference, its two log-probabilities. Change what is trained here."""

    def __init__(self, model: Any, args: Args) -> None:
        super().__init__()
        self.packed = use_row_attention(model)
        self.model, self.head, self.args = model, output_head(model), args

    def forward(self, batch: rl.Packed, reference: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden, router_loss = hidden_and_router_loss(self.model, batch)  # only a mixture of experts has the second
        by_token = rl.token_logprobs(hidden, self.head, batch.targets)
        logprobs = rl.sum_by_row(by_token, batch).view(-1, 2)  # [pairs, 2]: chosen, then rejected
        if reference is None:
            return logprobs[:, 0], logprobs[:, 1]
        beta, lengths = self.args.beta, rl.sum_by_row(torch.ones_like(by_token), batch).view(-1, 2)
        ratios = logprobs - reference
        chosen, rejected = ratios.unbind(1)
        per_token = ratios[:, 0] / lengths[:, 0] - ratios[:, 1] / lengths[:, 1]
        margins = beta * (per_token if self.args.loss_type == "simpo" else chosen - rejected)
        if self.args.loss_type == "simpo":  # its reference is 0
            losses = -F.logsigmoid(margins - self.args.simpo_gamma)
        elif self.args.loss_type == "ipo":
            losses = (per_token - 1 / (2 * beta)).square()
        else:
            losses = -F.logsigmoid(margins)
        return losses + router_loss / max(len(by_token), 1), margins  # that loss was summed over the targets


def wrapped_loss(model: Any, args: Args, device: torch.device, dtype: torch.dtype) -> tuple[Loss, nn.Module]:
    """Return the model's loss, and its wrapper. Every rank must call it."""
    objective = Loss(model, args)
    if args.fsdp:
        return objective, rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    return objective, rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, on several ranks


@torch.no_grad()
def score_pairs(
    objective: Loss, data: Rows, rows: Sequence[int], reference: Tensor | None, args: Args, device: Any, dtype: Any
) -> list[list[float]]:
    """Return the loss module's two results for each of these rows, in order. Every rank must call it."""
    outputs: dict[int, list[float]] = {}
    lengths = preferences.pair_sizes(data, objective.model)[rows]
    objective.eval()
    for places in run.eval_batches(args, lengths):
        mine = [rows[place] for place in places]
        known = None if reference is None else rl.to_device(reference[mine], device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            results = objective(preferences.pack_pairs(data, mine).to(device), known)
        outputs.update(zip(places, torch.stack(results, dim=1).tolist(), strict=True))
    objective.train()
    return rl.gather_in_order(outputs)


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = preferences.load_data(args)
    data = train or valid
    if args.preview:
        return preferences.preview(data, tokenizer)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=preferences.METRICS)

    # The reference is computed once for each pair, before a checkpoint replaces the starting weights.
    reference, missing = preferences.kept_reference(plan, train, valid, args.seed)

    def fill_reference(scorer: Loss) -> None:
        while missing:
            split, rows = missing.popitem()
            rl.say(f"Computing the reference's log-probabilities for {len(rows):,} pairs")
            pairs = train if split == "train" else valid
            reference[split][rows] = torch.tensor(score_pairs(scorer, pairs, rows, None, args, device, dtype))

    if args.loss_type == "simpo":
        reference, missing = {split: torch.zeros_like(table) for split, table in reference.items()}, {}
    other, revision = choose_reference(plan) if missing else (None, None)
    if other:
        other_config = preferences.reference_config(other, tokenizer, config)
        model = run.load_frozen(
            other, args, other_config, tokenizer, dtype, revision=revision, flag="ref_model_name_or_path"
        )
        fill_reference(wrapped_loss(model, args, device, dtype)[0])
        del model
        gc.collect()  # frees that model before the next one loads
    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    objective, net = wrapped_loss(model, args, device, dtype)
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    fill_reference(objective)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)
    state["reference"] = reference  # saved, but read by `kept_reference`

    def evaluate() -> tuple[dict[str, float], list[dict[str, Any]]]:
        results = score_pairs(objective, valid, range(len(valid)), reference["valid"], args, device, dtype)
        return preferences.score(results)

    tokens, collate = data["input_ids"], partial(preferences.pack_pairs, data)
    sizes = preferences.pair_sizes(data, model)
    batches = run.planned_batches(args, plan, sizes, collate, device, packed=objective.packed, tokens=tokens)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *evaluate())

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    losses, margins = net(batch, rl.to_device(reference["train"][batch.rows[::2]], device))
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
        main(run.parse_settings(Args))
