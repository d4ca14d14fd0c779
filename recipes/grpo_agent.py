"""GRPO over many turns: the model calls `TOOLS`, `respond` answers it, and `reward` scores the whole episode.

torchrun recipes/grpo_agent.py
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoModelForCausalLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import (
    answers,
    episodes,
    hidden_and_router_loss,
    may_skip_weights,
    output_head,
    prompts,
    rewards,
    use_row_attention,
)
from rawloop.text.reference import as_it_starts
from rawloop.text.rl.groups import cut_groups

Messages = list[dict[str, Any]]
# Functions that the model may call. Each needs type hints, and a docstring that describes its Args.
TOOLS: list[Callable[..., Any]] = []


def respond(messages: Messages, row: dict[str, Any]) -> Messages | str | None:
    """Answer a reply that calls no tool: with the user's text, with messages, or with None to end the episode."""
    guess, secret = answers.final_answer(messages[-1]["content"]), answers.right_answer(row)
    if answers.same_value(guess, secret):
        return None
    if not (guess.isdecimal() and secret.isdecimal()):
        return "guess"
    return "higher" if float(guess) < float(secret) else "lower"


def reward(messages: Messages, row: dict[str, Any]) -> float:
    """Score an episode, which ends with the model's last reply. This one is 1 if that has the row's answer."""
    said, right = answers.final_answer(messages[-1]["content"]), answers.right_answer(row)
    return float(answers.same_value(said, right))


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, episodes.EpisodeFlags):
    USUAL_RATES = (1e-6, 1e-3)
    learning_rate: float = flag(None, "The peak rate. By default 1e-6; with LoRA 1e-5.", fixed=True, low=0)
    num_generations: int = flag(8, "Episodes to play for each prompt.", fixed=True, low=2)
    temperature: float = flag(1.0, "For sampling, and so for the policy.", fixed=True, low=1e-3)
    beta: float = flag(0.0, "Weight of the KL term toward the model as it starts.", fixed=True, low=0)
    reward_threads: int = flag(32, "The most calls of respond and reward at once. With 1, in the main thread.", low=1)
    cache_gb: float | None = flag(None, "The sampler's cache. By default half of a GPU's free memory.", low=1e-6)
    per_device_train_batch_size: int = flag(4, "The most prompts in one forward, each with its episodes.", low=1)
    per_device_eval_batch_size: int = flag(1024, "The most prompts' worth of episodes to play at once.", low=1)


def parse_args(argv: list[str]) -> Args:
    args = run.parse_settings(Args, argv)
    has_data = args.data_path or args.eval_data_path or args.datasets
    return args if has_data else run.parse_settings(Args, ["--config", "grpo-guessing", *argv])


class Loss(nn.Module):
    """A micro-batch's summed loss and figures; without advantages, log-probabilities. Change what is trained here."""

    def __init__(self, model: Any, args: Args) -> None:
        super().__init__()
        self.model, self.head, self.args = model, output_head(model), args

    def forward(self, batch: rl.Packed, advantages: Any = None, sampled: Any = None, reference: Any = None) -> Any:
        hidden, router_loss = hidden_and_router_loss(self.model, batch)  # only a mixture of experts has the second
        logprobs = rl.token_logprobs(hidden, self.head, batch.targets, temperature=self.args.temperature)
        if advantages is None:
            return logprobs
        # These very weights sampled the replies, so the ratio is 1 and needs no clip. Its gradient is that of logprobs.
        ratio = (logprobs - logprobs.detach()).exp()
        losses = -ratio * advantages[batch.target_rows]
        figures = {"logprob_gap": (logprobs.detach() - sampled).abs()}  # from the sampler's; it should be only rounding
        if reference is not None:
            figures["kl"] = (reference - logprobs).exp() - (reference - logprobs) - 1
            losses = losses + self.args.beta * figures["kl"]
        return losses.sum() + router_loss, figures

    def generate(self, data: Rows, rows: Sequence[int], seeds: list[list[int]], **options: Any) -> list[Any]:
        options |= {"reward_threads": self.args.reward_threads, "cache_gb": self.args.cache_gb}
        options["max_replies"] = options["count"] * self.args.per_device_eval_batch_size
        return episodes.play(self.model, data, rows, seeds, tools=TOOLS, respond=respond, reward=reward, **options)


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    train, valid, tokenizer, config = episodes.load_data(args, tools=TOOLS, reward=reward)
    data = train or valid
    if args.preview:
        return prompts.preview(data, tokenizer)
    metrics = episodes.try_environment(respond, reward, train, valid)  # so that a mistake shows before the model loads
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metrics)

    def wrapped_loss(model: Any) -> tuple[Loss, Any]:  # the model's loss, and its wrapper
        use_row_attention(model)
        objective = Loss(model, args)
        if args.fsdp:
            return objective, rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
        return objective, rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, on several ranks

    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)
    objective, net = wrapped_loss(model)
    frozen = as_it_starts(objective) if args.beta and args.lora_r else None  # it keeps a copy of only the adapters
    if args.beta and not args.lora_r:
        second = run.load_frozen(args.model_name_or_path, args, config, tokenizer, dtype, revision=args.revision)
        frozen = wrapped_loss(second)[0].eval()
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model, why_no_gradient=rewards.NO_GRADIENT)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)
    cutting: Any = {"rank": rank, "world": world, "device": device, **run.ceilings(args)}
    limits, tools = args.limits(tokenizer, config), episodes.ToolWatch(resumes=plan.start > 0)

    def sample(data: Rows, rows: Sequence[int], step: int, unsaved: int, **options: Any) -> list[list[Any]]:
        """Return each row's scored episodes, on every rank. If the environment fails, save step `unsaved` first."""
        seeds = [[args.seed, step, row] for row in rows[rank::world]]  # so that the layout cannot change a draw
        objective.eval()
        with autocast():
            played = objective.generate(data, rows[rank::world], seeds, waiting=log.waiting, **options, **limits)
        objective.train()
        try:
            return tools.checked(rewards.gathered(dict(zip(range(rank, len(rows), world), played, strict=True))))
        except rewards.RewardError:
            if unsaved > plan.start:
                run.save(plan, unsaved, model, optimizer, state, tokenizer)
                rl.wait_for_save()
            raise

    def evaluate(unsaved: int = 0) -> tuple[Any, Any]:
        groups = sample(valid, range(len(valid)), 0, unsaved, count=1, temperature=0)
        return prompts.score([group[0] for group in groups])

    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *evaluate())

    for step in range(plan.start, plan.total):
        rl.seed_step(args.seed, step, rank)
        rows = plan.rows_at(step)
        log.begin("sampling")
        groups = sample(data, rows, step, step, count=args.num_generations, temperature=args.temperature)
        log.begin("training")
        scores = torch.tensor([[episode["reward"] for episode in group] for group in groups])
        advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
        played = [episode for group in groups for episode in group]
        tokens = sum(episode["length"] for episode in played)  # of the whole step, so the cut cannot matter
        varied = scores.amin(1) < scores.amax(1)  # equal rewards give no advantage, so no gradient but the KL term's
        useful = [at for at in range(len(rows)) if args.beta or varied[at]]
        parts = cut_groups(model, useful, episodes.sizes(groups), episodes.padded_sizes(groups), **cutting) or [[]]
        for part in parts:
            batch = episodes.pack([[played[at] for at in part]]).to(device)  # only sampled tokens are targets
            by_row = rl.to_device(advantages.flatten()[part][batch.rows], device)  # an episode may have several rows
            sampled = rl.to_device(torch.tensor([value for at in part for value in played[at]["logprobs"]]), device)
            with torch.no_grad(), autocast():
                reference = frozen(batch) if frozen else None
            with rl.sync_gradients(net, part is parts[-1]):
                with autocast():
                    loss, figures = net(batch, by_row, sampled, reference)
                scaler.scale(loss * world / tokens).backward()  # ranks average their gradients; shares must add up
            log.add(loss * scores.numel() / tokens, targets=0, rows=0, batch=batch, per_token=figures)
        log.add(torch.zeros(()), **prompts.totals(groups[rank::world]), micro_batches=0)  # each rank counts its share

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
            log.samples(done, rewards.as_samples(groups[0], advantages[0], data, rows[0]))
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
    tools.finish()
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(parse_args(sys.argv[1:]))
