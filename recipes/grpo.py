"""Reinforcement learning with GRPO: sample replies, score them with `reward`, and make the better ones likelier.

torchrun recipes/grpo.py
torchrun recipes/grpo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path gsm8k.jsonl
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoModelForCausalLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import (
    answers,
    hidden_and_router_loss,
    may_skip_weights,
    output_head,
    prompts,
    rewards,
    sample_groups,
    use_row_attention,
)
from rawloop.text.rl.groups import cut_groups


def reward(reply: str, row: dict[str, Any]) -> float:
    """Score one reply, given all the fields of its row. This one is 1 if the reply's final answer is right."""
    said, right = answers.final_answer(reply), answers.right_answer(row)
    return float(answers.same_value(said, right))


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, prompts.PromptFlags):
    USUAL_RATES = (1e-6, 1e-3)
    learning_rate: float = flag(None, "The peak rate. By default 1e-6; with LoRA 1e-5.", fixed=True, low=0)
    num_generations: int = flag(8, "Replies to sample for each prompt.", fixed=True, low=2)
    max_new_tokens: int = flag(256, "The most tokens in a reply.", fixed=True, low=1)
    temperature: float = flag(1.0, "For sampling, and so for the policy.", fixed=True, low=1e-3)
    beta: float = flag(0.0, "Weight of the KL term, which needs a frozen copy of the model.", fixed=True, low=0)
    per_device_train_batch_size: int = flag(4, "The most prompts in one forward, each with all its replies.", low=1)
    per_device_eval_batch_size: int = flag(8, "The most prompts' worth of replies to sample at once.", low=1)


def parse_args(argv: list[str]) -> Args:
    args = run.parse_settings(Args, argv)
    has_data = args.data_path or args.eval_data_path or args.datasets
    return args if has_data else run.parse_settings(Args, ["--config", "grpo-digits", *argv])


class Loss(nn.Module):
    """One micro-batch's summed loss; without advantages, each token's log-probability. Change what is trained here."""

    def __init__(self, model: Any, args: Args) -> None:
        super().__init__()
        self.model, self.head, self.args = model, output_head(model), args

    def forward(self, batch: rl.Packed, advantages: Tensor | None = None, reference: Tensor | None = None) -> Tensor:
        hidden, router_loss = hidden_and_router_loss(self.model, batch)  # only a mixture of experts has the second
        logprobs = rl.token_logprobs(hidden, self.head, batch.targets, temperature=self.args.temperature)
        if advantages is None:
            return logprobs
        # These very weights sampled the replies, so the ratio is 1 and needs no clip. Its gradient is that of logprobs.
        ratio = (logprobs - logprobs.detach()).exp()
        losses = -ratio * advantages[batch.target_rows]
        if reference is not None:
            losses = losses + self.args.beta * ((reference - logprobs).exp() - (reference - logprobs) - 1)
        return losses.sum() + router_loss

    def generate(self, starts: list[Any], seeds: list[list[int]], **options: Any) -> list[list[list[int]]]:
        options |= {"max_new_tokens": self.args.max_new_tokens, "synced": self.args.fsdp}
        options["max_replies"] = options["count"] * self.args.per_device_eval_batch_size
        return sample_groups(self.model, starts, seeds, **options)


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    train, valid, tokenizer, config = prompts.load_data(args, max_new_tokens=args.max_new_tokens, reward=reward)
    data = train or valid
    if args.preview:
        return prompts.preview(data, tokenizer)
    metrics = rewards.try_reward(reward, train, valid)  # so that a mistake shows before the model loads
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metrics)

    def wrapped_loss(model: Any) -> tuple[Loss, Any]:
        """Return the model's loss, and its wrapper."""
        use_row_attention(model)
        objective = Loss(model, args)
        if args.fsdp:
            return objective, rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
        return objective, rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, on several ranks

    def load_reference() -> Any:
        if args.lora_r:  # its base is in 16 or 4 bits already, and must be rounded just as the policy's is
            return run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
        return run.load_frozen(args.model_name_or_path, args, config, tokenizer, dtype, revision=args.revision)

    frozen = wrapped_loss(load_reference().requires_grad_(False))[0].eval() if args.beta else None
    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    objective, net = wrapped_loss(model)
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model, why_no_gradient=rewards.NO_GRADIENT)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)
    ranks: Any = {"rank": rank, "world": world, "device": device}
    stops = model.generation_config.eos_token_id

    def sample(data: Rows, rows: list[int], step: int, unsaved: int, **options: Any) -> list[list[dict[str, Any]]]:
        """Return each row's group of scored replies, on every rank. If the reward fails, save step `unsaved` first."""
        places = range(rank, len(rows), world)
        starts = [data["input_ids"][rows[place]] for place in places]
        seeds = [[args.seed, step, rows[place]] for place in places]  # so that the layout cannot change a draw
        objective.eval()
        with autocast():
            drawn = dict(zip(places, objective.generate(starts, seeds, **options), strict=True))
        objective.train()
        try:
            return rewards.scored_groups(drawn, reward, data, rows, tokenizer, stops)
        except rewards.RewardError:
            if unsaved > plan.start:
                run.save(plan, unsaved, model, optimizer, state, tokenizer)
                rl.wait_for_save()
            raise

    def evaluate(unsaved: int = 0) -> tuple[Any, Any]:
        groups = sample(valid, [*range(len(valid))], 0, unsaved, count=1, temperature=0)
        return prompts.score([group[0] for group in groups])

    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *evaluate())

    for step in range(plan.start, plan.total):
        rl.seed_step(args.seed, step, rank)
        rows = plan.rows_at(step)
        groups = sample(data, rows, step, step, count=args.num_generations, temperature=args.temperature)
        scores = torch.tensor([[reply["reward"] for reply in group] for group in groups])
        advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
        lengths = np.array([[reply["length"] for reply in group] for group in groups])
        tokens = int(lengths.sum())  # of the whole step on all ranks, so the cut cannot matter
        # A group with equal rewards has no advantage, and so no gradient but the KL term's.
        varied = scores.amin(1) < scores.amax(1)
        useful = [at for at in range(len(rows)) if args.beta or varied[at]]
        prompt_lengths = np.array([len(data["input_ids"][row]) for row in rows])
        by_group, by_reply = prompt_lengths + lengths.sum(1), prompt_lengths[:, None] + lengths
        parts = cut_groups(model, useful, by_group, by_reply, **run.ceilings(args), **ranks) or [[]]
        for part in parts:
            places = [divmod(number, args.num_generations) for number in part]
            starts = [data["input_ids"][rows[at]] for at, _ in places]
            replies = [[groups[at][reply]["tokens"]] for at, reply in places]
            batch = rl.pack_continuations(starts, replies, part).to(device)
            with torch.no_grad(), autocast():
                reference = frozen(batch) if frozen else None
            with rl.sync_gradients(net, part is parts[-1]):
                with autocast():
                    loss = net(batch, rl.to_device(advantages.flatten()[part], device), reference)
                scaler.scale(loss * world / tokens).backward()  # ranks average their gradients; shares must add up
            log.add(loss * scores.numel() / tokens, targets=0, rows=0, batch=batch)
        # Each rank counts its share of the groups, and every logged figure is then a mean over the replies.
        log.add(torch.zeros(()), **prompts.totals(groups[rank::world]), micro_batches=0)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        alarms = rl.stack_scalars(~norm.isfinite(), stop_requested())
        dist.all_reduce(alarms, dist.ReduceOp.MAX)  # every rank must skip, or stop, at the same step
        broken, signalled = alarms.bool().tolist()
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        done = step + 1
        if broken or plan.logs_at(done):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
            log.samples(done, prompts.shown(groups[0]))
        if problem := log.record_step(done, norm * varied.any(), skipped=broken, scaler=scaler):
            raise rl.UsageError(problem)  # too many skips in a row, or no reward has taught anything
        scaler.update()
        if plan.evaluates_at(done):
            log.evaluation(done, *evaluate(done))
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
        main(parse_args(sys.argv[1:]))
