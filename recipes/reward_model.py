"""Train a reward model: one score for a prompt and an answer, higher for the chosen answer than for the rejected one.

torchrun recipes/reward_model.py
torchrun recipes/reward_model.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path pairs.jsonl
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import label_logits, may_skip_weights, preferences, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, preferences.PreferenceFlags):
    USUAL_RATES = (1e-4, 1e-3)
    learning_rate: float = flag(None, "The peak rate. By default 1e-4; with LoRA 1e-3.", fixed=True, low=0)


class Loss(nn.Module):
    """Each pair's Bradley-Terry loss, and its margin. Change what is trained here."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: rl.Packed) -> tuple[Tensor, Tensor]:
        chosen, rejected = (
            label_logits(self.model, batch).view(-1, 2).unbind(1)
        )  # the model's own head gives the scores
        return -F.logsigmoid(chosen - rejected), chosen - rejected


def build_optimizer(groups: list[dict[str, Any]], model: nn.Module, args: Args) -> torch.optim.Optimizer:
    adam: Any = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=args.learning_rate)
    if args.optim == "muon":
        return rl.MuonWithAdamW(groups, model, **adam)
    if args.optim == "adamw_8bit":
        return rl.adamw_8bit(groups, **adam)
    return torch.optim.AdamW(groups, fused=True, **adam)


@torch.no_grad()
def evaluate(
    objective: Loss, valid: Rows, args: Args, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    (rank, world), lengths = rl.rank_and_world(), valid["input_ids"].lengths()
    outputs: dict[int, list[float]] = {}
    objective.eval()
    for rows in rl.eval_rows(lengths, max_rows=args.per_device_eval_batch_size, rank=rank, world=world):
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

    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    preferences.as_reward_model(config, tokenizer)
    loading: Any = run.load_options(args) | {"has_checkpoint": bool(plan.checkpoint)}
    model = run.new_or_pretrained(AutoModelForSequenceClassification, args, config, **loading)
    run.add_lora(model, args, device, dtype)  # only with --lora_r
    use_row_attention(model)
    objective = Loss(model)
    run.apply_model_flags(model, args)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    optimizer = build_optimizer(rl.decay_param_groups(objective, args.weight_decay), model, args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        rl.load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        rl.load_checkpoint(plan.checkpoint, model)

    batches = rl.step_batches(
        data["input_ids"].lengths(),
        partial(preferences.pack_pairs, data, one_target=True),
        range(plan.start, plan.total),
        batch_size=plan.batch_size,
        max_rows=args.per_device_train_batch_size,
        seed=args.seed,
        rank=rank,
        world=world,
        device=device,
        packed=True,
        workers=args.dataloader_num_workers,
    )
    stop_requested = rl.watch_signals()
    metrics: dict[str, float] = {}
    predictions: list[dict[str, Any]] = []
    if plan.eval_first:
        log.evaluation(0, evaluate(objective, valid, args, device, dtype)[0])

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
        broken, signalled = rl.any_rank(~norm.isfinite(), stop_requested())  # the step's only host read
        done = step + 1
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        log.advance()
        if broken or run.due(done, args.logging_steps, plan.total):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        log.skips = rl.count_skip(log.skips, done, scaler.get_scale()) if broken else 0
        scaler.update()
        metrics = {}
        if run.due(done, plan.eval_every, plan.total):
            metrics, predictions = evaluate(objective, valid, args, device, dtype)
            log.evaluation(done, metrics)
        score = run.best_score(args, metrics)  # any checkpoint that has one may turn out to be the best
        stop = signalled or (done == args.stop_after_step and done < plan.total)
        if stop or score is not None or run.due(done, plan.save_every, plan.total):
            options = {"state": state, "tokenizer": tokenizer, "settings": plan.settings, "keep": args.save_total_limit}
            options["background"] = args.save_in_background
            rl.save_checkpoint(plan.output_dir, done, model, optimizer, score=score, **options)
        if stop:
            log.close()
            raise run.stop_run(plan, done, signalled=signalled)

    went_back = run.restore_best(plan, model)
    if args.do_train:
        run.export_model(plan, model, tokenizer)
    if valid and args.do_eval and (went_back or not metrics):
        metrics, predictions = evaluate(objective, valid, args, device, dtype)
        log.evaluation(plan.total, metrics)
    log.close()
    run.finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
