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
import torch.nn.functional as F
from torch import Tensor, nn

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import hidden_states, load_decoder, may_skip_weights, output_head, preferences, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, preferences.PreferenceFlags):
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
        self.model, self.head, self.args = model, output_head(model), args

    def forward(self, batch: rl.Packed, reference: Tensor | None = None) -> tuple[Tensor, Tensor]:
        by_token = rl.token_logprobs(hidden_states(self.model, batch), self.head, batch.targets)
        logprobs = rl.sum_by_row(by_token, batch).view(-1, 2)  # [pairs, 2]: chosen, then rejected
        if reference is None:
            return logprobs[:, 0], logprobs[:, 1]
        beta, lengths = self.args.beta, rl.sum_by_row(torch.ones_like(by_token), batch).view(-1, 2)
        ratios = logprobs - reference
        chosen, rejected = ratios.unbind(1)
        per_token = ratios[:, 0] / lengths[:, 0] - ratios[:, 1] / lengths[:, 1]
        if self.args.loss_type == "simpo":  # its reference is 0
            return -F.logsigmoid(beta * per_token - self.args.simpo_gamma), beta * per_token
        if self.args.loss_type == "ipo":
            return (per_token - 1 / (2 * beta)).square(), beta * (chosen - rejected)
        return -F.logsigmoid(beta * (chosen - rejected)), beta * (chosen - rejected)


def build_optimizer(groups: list[dict[str, Any]], model: nn.Module, args: Args) -> torch.optim.Optimizer:
    adam: Any = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=args.learning_rate)
    if args.optim == "muon":
        return rl.MuonWithAdamW(groups, model, **adam)
    if args.optim == "adamw_8bit":
        return rl.adamw_8bit(groups, **adam)
    return torch.optim.AdamW(groups, fused=True, **adam)


def build_loss(args: Args, name: str | None, config: Any, tokenizer: Any, device: Any, dtype: Any) -> tuple[Loss, Any]:
    """Return the loss of the named model, and its wrapper. Every rank must call it."""
    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    if name == args.model_name_or_path:
        model = load_decoder(name, config, tokenizer, revision=args.revision, **run.load_options(args))
        run.add_lora(model, args, device, dtype)  # only with --lora_r
    else:
        model = load_decoder(name, config, tokenizer, dtype="auto" if args.fsdp else torch.float32, will_train=False)
    use_row_attention(model)
    objective = Loss(model, args)
    run.apply_model_flags(model, args)
    if args.fsdp:
        return objective, rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    return objective, rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, on several ranks


@torch.no_grad()
def score_pairs(
    objective: Loss, data: Rows, rows: Sequence[int], reference: Tensor | None, args: Args, device: Any, dtype: Any
) -> list[list[float]]:
    """Return the loss module's two results for each of these rows, in order. Every rank must call it."""
    rank, world = rl.rank_and_world()
    outputs: dict[int, list[float]] = {}
    lengths = data["input_ids"].lengths()[rows]
    objective.eval()
    for places in rl.eval_rows(lengths, max_rows=args.per_device_eval_batch_size, rank=rank, world=world):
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
    other = args.ref_model_name_or_path
    other_config = other and preferences.reference_config(other, tokenizer, config)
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
    if other and missing:
        fill_reference(build_loss(args, other, other_config, tokenizer, device, dtype)[0])
        gc.collect()  # frees that model before the next one loads
    objective, net = build_loss(args, args.model_name_or_path, config, tokenizer, device, dtype)
    model = objective.model
    optimizer = build_optimizer(rl.decay_param_groups(objective, args.weight_decay), model, args)
    fill_reference(objective)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        rl.load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        rl.load_checkpoint(plan.checkpoint, model)
    state["reference"] = reference  # saved, but read by `kept_reference`

    def evaluate() -> tuple[dict[str, float], list[dict[str, Any]]]:
        results = score_pairs(objective, valid, range(len(valid)), reference["valid"], args, device, dtype)
        return preferences.score(results)

    batches = rl.step_batches(
        data["input_ids"].lengths(),
        partial(preferences.pack_pairs, data),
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
        log.evaluation(0, evaluate()[0])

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
            metrics, predictions = evaluate()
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
        metrics, predictions = evaluate()
        log.evaluation(plan.total, metrics)
    log.close()
    run.finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
