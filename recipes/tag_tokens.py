"""Label each token, from character spans or from one tag for each word.

torchrun recipes/tag_tokens.py
torchrun recipes/tag_tokens.py --model_name_or_path google-bert/bert-base-cased --data_path spans.csv
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import label_logits, labels_of, may_skip_weights, pack_labelled, tagging, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, tagging.TaggingFlags):
    objective: Literal["tag_tokens"] = flag("tag_tokens", "Lets a preset say which recipe it is for.")


class Loss(nn.Module):
    """One micro-batch's summed loss (in evaluation, each row's), and its logits. Change what is trained here."""

    class_weights: Tensor

    def __init__(self, model: Any, class_weights: Sequence[float]) -> None:
        super().__init__()
        self.model, self.weights_on_host = model, torch.tensor(class_weights or [1.0] * model.config.num_labels)
        self.register_buffer("class_weights", self.weights_on_host.clone())

    def forward(self, batch: rl.Packed) -> tuple[Tensor, Tensor]:
        logits = label_logits(self.model, batch)  # [labelled tokens, classes]
        losses = F.cross_entropy(logits, batch.targets, weight=self.class_weights, reduction="none")
        return losses.sum() if self.training else rl.sum_by_row(losses, batch), logits.detach()

    def divisor(self, data: Rows, rows: Sequence[int]) -> float:
        """What turns the summed loss of these rows into a mean: the total weight of their labels."""
        return self.weights_on_host[labels_of(data, rows)].double().sum().item()


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, args: Args, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    objective.eval()
    losses: dict[int, float] = {}
    outputs: dict[int, list[int]] = {}
    for rows in run.eval_batches(args, valid["input_ids"].lengths()):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss, logits = objective(pack_labelled(valid, rows).to(device))
        losses.update(zip(rows, loss.tolist(), strict=True))
        classes = logits.argmax(-1).cpu().split([len(valid["ranges"][row]) // 2 for row in rows])
        outputs.update((row, classes[at].tolist()) for at, row in enumerate(rows))
    objective.train()

    counts = [objective.divisor(valid, [row]) for row in range(len(valid))]
    metrics, predictions = tagging.score(valid, rl.gather_in_order(outputs), objective.model.config)
    return run.mean_losses(valid, rl.gather_in_order(losses), counts) | metrics, predictions


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = tagging.load_data(args)
    data = train or valid
    if args.preview:
        return tagging.preview(data, tokenizer, config)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=tagging.metric_names(config))
    run.refuse_router_loss(config, plan)  # transformers computes none for a classifier

    model = run.load_model(AutoModelForTokenClassification, args, plan, config, tokenizer, device, dtype)
    packed = use_row_attention(model)
    objective = Loss(model, args.class_weights)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)

    lengths = data["input_ids"].lengths()
    batches = run.planned_batches(args, plan, lengths, partial(pack_labelled, data), device, packed=packed)
    validate = partial(evaluate, objective, valid, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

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
