"""Train a causal language model on text, token numbers, prompts and completions, or chats.

torchrun recipes/causal_lm.py
torchrun recipes/causal_lm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --data_path chats.jsonl
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import (
    continue_prompts,
    hidden_and_router_loss,
    lm_data,
    load_decoder,
    may_skip_weights,
    output_head,
    sample_replies,
    use_row_attention,
)


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.SampleFlags, lm_data.LanguageDataFlags, run.TrainingFlags):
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
        return continue_prompts(self.model, prompts, **options)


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
    rank, world = rl.rank_and_world()
    batches = rl.eval_rows(
        valid["input_ids"].lengths(), max_rows=args.per_device_eval_batch_size, rank=rank, world=world
    )
    objective.eval()
    outputs: dict[int, float] = {}
    for rows in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            losses = objective(rl.pack(valid, rows).to(device))
        outputs.update(zip(rows, losses.tolist(), strict=True))
    objective.train()

    metrics, predictions = lm_data.score(rl.gather_in_order(outputs), valid["targets"].scalars().tolist())
    return metrics, predictions


def sample(objective: Loss, valid: Rows, tokenizer: Any, args: Args, autocast: Any) -> list[dict[str, Any]]:
    """Return a few generations for the log. Every rank must call it."""
    options: dict[str, Any] = {"count": args.num_samples, "max_new_tokens": args.max_new_tokens, "seed": args.seed}
    stops = objective.model.generation_config.eos_token_id
    objective.eval()
    with autocast:
        samples = sample_replies(
            objective.generate, valid, tokenizer, stops=stops, prompts=args.sample_prompts, **options
        )
    objective.train()
    return samples


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = lm_data.load_data(args)
    data = train or valid
    if args.preview:
        return lm_data.preview(data, tokenizer)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=lm_data.METRICS)

    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    loading: Any = run.load_options(args) | {"revision": args.revision, "will_train": args.do_train}
    model = load_decoder(args.model_name_or_path, config, tokenizer, **loading)
    run.add_lora(model, args, device, dtype)  # only with --lora_r
    packed = use_row_attention(model)
    objective = Loss(model)
    run.apply_model_flags(model, args)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = build_optimizer(rl.decay_param_groups(objective, args.weight_decay), model, args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        rl.load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        rl.load_checkpoint(plan.checkpoint, model)

    target_counts = data["targets"].scalars()
    batches = rl.step_batches(
        data["input_ids"].lengths(),
        partial(rl.pack, data),
        range(plan.start, plan.total),
        batch_size=plan.batch_size,
        max_rows=args.per_device_train_batch_size,
        seed=args.seed,
        rank=rank,
        world=world,
        device=device,
        packed=packed,
        workers=args.dataloader_num_workers,
    )
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    stop_requested = rl.watch_signals()
    metrics: dict[str, float] = {}
    predictions: list[dict[str, Any]] = []
    if plan.eval_first:
        log.evaluation(0, evaluate(objective, valid, args, device, dtype)[0])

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
            log.samples(done, sample(objective, valid, tokenizer, args, autocast))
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
        log.samples(plan.total, sample(objective, valid, tokenizer, args, autocast))
    log.close()
    run.finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
