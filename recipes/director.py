"""Train a DIRECTOR head on texts of two classes, so that generation can be steered toward either.

torchrun recipes/director.py
torchrun recipes/director.py --model_name_or_path openai-community/gpt2 --data_path comments.csv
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
    director,
    hidden_and_router_loss,
    lm_data,
    may_skip_weights,
    output_head,
    sample_steered,
    use_row_attention,
)
from rawloop.text.steering import HEAD_NAME, continue_steered, director_head


@dataclass
class Args(run.LoopFlags, run.BatchFlags, director.DirectorFlags):
    objective: Literal["director"] = flag("director", "Lets a preset say which recipe it is for.")


class Loss(nn.Module):
    """One micro-batch's summed loss and its three terms; in evaluation, each row's. Change what is trained here.

    Every term is a mean over the same targets, so one divisor serves all three.
    """

    def __init__(self, model: Any, class_head: nn.Linear, gamma: float) -> None:
        super().__init__()
        self.model, self.head, self.class_head, self.gamma = model, output_head(model), class_head, gamma

    def forward(self, batch: rl.Packed, row_classes: Tensor) -> Tensor:
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)
        classes = row_classes[batch.target_rows]

        def language_loss(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, to save memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none")

        def class_losses(logits: Tensor, part: slice) -> Tensor:
            at_target = logits.gather(1, batch.targets[part, None])[:, 0]
            class_loss = F.binary_cross_entropy_with_logits(at_target, classes[part], reduction="none")
            # Tokens that did not occur are pulled toward "no opinion".
            others = (logits.sigmoid() - 0.5).square().sum(1) - (at_target.sigmoid() - 0.5).square()
            return torch.stack([class_loss, others / (logits.shape[1] - 1)], dim=1)

        both = rl.map_logits(class_losses, hidden, self.class_head)
        if self.training:
            language, both = rl.sum_over_logits(language_loss, hidden, self.head) + router_loss, both.sum(0)
        else:
            language = rl.sum_by_row(rl.map_logits(language_loss, hidden, self.head), batch)
            both = rl.sum_by_row(both, batch)
        class_loss, norm_loss = both.unbind(-1)
        return torch.stack([language + self.gamma * class_loss + norm_loss, language, class_loss, norm_loss], dim=-1)

    def generate(self, prompts: list[list[int]], **options: Any) -> list[list[int]]:
        return continue_steered(self.model, self.class_head, prompts, **options)


def classes_of(data: Rows, rows: list[int], device: torch.device) -> Tensor:
    return rl.to_device(torch.tensor([float(data["class"][row][0]) for row in rows]), device)


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, judge: Any, tokenizer: Any, args: Args, device: Any, dtype: Any) -> Any:
    """Return the metrics, the predictions in input order, and samples steered each way. Every rank must call it."""
    generate = partial(objective.generate, gamma=args.director_gamma_generate)
    outputs: dict[int, list[float]] = {}
    objective.eval()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        for rows in run.eval_batches(args, valid["input_ids"].lengths()):
            terms = objective(rl.pack(valid, rows).to(device), classes_of(valid, rows, device))
            outputs.update(zip(rows, terms.tolist(), strict=True))
        samples = sample_steered(generate, judge, tokenizer, **args.sampling())
    objective.train()
    return *director.score(rl.gather_in_order(outputs), valid["targets"].scalars().tolist()), samples


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, config = director.load_data(args)
    data = train or valid
    if args.preview:
        return lm_data.preview(data, tokenizer)
    judge = args.director_eval_classifier and director.load_judge(args.director_eval_classifier)
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=director.METRICS)

    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    model.requires_grad_(not args.director_frozen)
    packed = use_row_attention(model)
    head, _ = director_head(model, args.model_name_or_path)
    beside = {HEAD_NAME: head}  # a file of its own, so that the model stays an ordinary one
    objective = Loss(model, head, args.director_gamma_train)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state, beside=beside)

    tokens, target_counts, collate = data["input_ids"], data["targets"].scalars(), partial(rl.pack, data)
    batches = run.planned_batches(args, plan, tokens.lengths(), collate, device, packed=packed, tokens=tokens)
    validate = partial(evaluate, objective, valid, judge, tokenizer, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        targets = target_counts[rows].sum().item()  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss, *terms = net(batch, classes_of(data, batch.rows, device))
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            named_terms = dict(zip(director.TERMS, terms, strict=True))
            log.add(loss, targets=len(batch.targets), rows=len(batch.rows), batch=batch, **named_terms)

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
            run.save(plan, done, model, optimizer, state, tokenizer, beside=beside)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model, beside=beside)
    run.export_model(plan, model, tokenizer, beside=beside)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
