"""Label each token, from character spans or from one tag for each word.

torchrun recipes/tag_tokens.py
torchrun recipes/tag_tokens.py --model_name_or_path google-bert/bert-base-cased --data_path spans.csv
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import label_logits, labels_of, may_skip_weights, pack_labelled, tagging, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, tagging.TaggingFlags):
    objective: Literal["tag_tokens"] = flag("tag_tokens", "Lets a preset say which recipe it is for.")


class Loss(nn.Module):
    """One micro-batch's summed loss, and the logits at its labels. Change what is trained here."""

    class_weights: Tensor

    def __init__(self, model: Any, class_weights: Sequence[float]) -> None:
        super().__init__()
        self.model, self.weights_on_host = model, torch.tensor(class_weights or [1.0] * model.config.num_labels)
        self.register_buffer("class_weights", self.weights_on_host.clone())

    def forward(self, batch: rl.Packed) -> tuple[Tensor, Tensor]:
        logits = label_logits(self.model, batch)  # [labelled tokens, classes]
        return F.cross_entropy(logits, batch.targets, weight=self.class_weights, reduction="sum"), logits.detach()

    def divisor(self, data: Rows, rows: Sequence[int]) -> float:
        """What turns the summed loss of these rows into a mean: the total weight of their labels."""
        return self.weights_on_host[labels_of(data, rows)].double().sum().item()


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
    total = torch.zeros((), device=device)
    outputs: dict[int, list[int]] = {}
    for rows in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss, logits = objective(pack_labelled(valid, rows).to(device))
        total += loss
        classes = logits.argmax(-1).cpu().split([len(valid["ranges"][row]) // 2 for row in rows])
        outputs.update((row, classes[at].tolist()) for at, row in enumerate(rows))
    objective.train()

    mean_loss = rl.sum_over_ranks(total)[0] / objective.divisor(valid, range(len(valid)))
    metrics, predictions = tagging.score(valid, rl.gather_in_order(outputs), objective.model.config)
    return {"eval_loss": mean_loss, **metrics}, predictions


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = tagging.load_data(args)
    data = train or valid
    if args.preview:
        return tagging.preview(data, tokenizer, config)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=tagging.metric_names(config))

    torch.manual_seed(args.seed)  # FSDP keeps each rank's slice of its own copy, so the copies must be equal
    model = run.new_or_pretrained(
        AutoModelForTokenClassification, args, config, has_checkpoint=bool(plan.checkpoint), **run.load_options(args)
    )
    run.add_lora(model, args, device, dtype)  # only with --lora_r
    packed = use_row_attention(model)
    objective = Loss(model, args.class_weights)
    run.apply_model_flags(model, args)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    optimizer = build_optimizer(rl.decay_param_groups(objective, args.weight_decay), model, args)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    if plan.checkpoint and args.do_train:
        rl.load_checkpoint(plan.checkpoint, model, optimizer, state=state)
    elif plan.checkpoint:
        rl.load_checkpoint(plan.checkpoint, model)

    batches = rl.step_batches(
        data["input_ids"].lengths(),
        partial(pack_labelled, data),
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
    stop_requested = rl.watch_signals()
    metrics: dict[str, float] = {}
    predictions: list[dict[str, Any]] = []
    if plan.eval_first:
        log.evaluation(0, evaluate(objective, valid, args, device, dtype)[0])

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        targets = objective.divisor(data, rows)  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss, _ = net(batch)
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=objective.divisor(data, batch.rows), rows=len(batch.rows), batch=batch)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        broken, signalled = rl.any_rank(~norm.isfinite(), stop_requested())  # the step's only host read
        done = step + 1
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad(set_to_none=device.type != "cpu")  # there, fresh memory costs more than zeroing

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
