"""Train a causal language model: the whole loop on one page. causal_lm.py adds evaluation, logging and FSDP.

torchrun recipes/minimal_lm.py
torchrun recipes/minimal_lm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --data_path chats.jsonl
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import rawloop as rl
from rawloop.models.training_mode import start_training
from rawloop.run import claim_folder, clean_exit, export_model, flag, parse_settings
from rawloop.text import hidden_and_router_loss, load_decoder, may_skip_weights, output_head, use_row_attention
from rawloop.text.lm_data import load_rows


@dataclass
class Args:  # a run cannot resume with another value of a `fixed` flag
    model_name_or_path: str | None = flag(None, "A hub name or a folder. By default a small new model.", fixed=True)
    data_path: str | None = flag(None, "Texts, prompts and completions, or chats. By default a sample.")
    output_dir: str | None = flag(None, "By default runs/minimal_lm-<hash of the settings>.")
    max_length: int | None = flag(None, "Longer rows are cut to this many tokens.", fixed=True, low=4)
    global_batch_size: int = flag(16, "Rows in a step, whatever the number of ranks.", fixed=True, low=1)
    per_device_train_batch_size: int = flag(8, "The most rows in one forward.", low=1)
    max_steps: int = flag(200, "Length of the run.", fixed=True, low=1)
    learning_rate: float | None = flag(None, "The peak rate: 5e-5, or 1e-3 for a new model.", fixed=True, low=0)
    mixed_precision: str = flag("auto", "auto is bf16 where the hardware has it; no is fp32.", fixed=True)
    disable_dropout: bool = flag(False, "Train without dropout.", fixed=True)
    save_steps: int = flag(100, "Steps between checkpoints.", low=1)
    seed: int = flag(42, "Fixes the initial weights, the order of rows and dropout.", fixed=True, low=0)
    resume_edited: bool = flag(False, "Continue a run although this script's code has been edited since.")


class Loss(nn.Module):
    """One micro-batch's summed loss. Change what is trained here."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.head = model, output_head(model)

    def forward(self, batch: rl.Packed) -> Tensor:
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none")

        return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup()
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    if dtype == torch.float16:
        raise rl.UsageError("--mixed_precision fp16 needs a loss scaler, which causal_lm.py has.")
    data, tokenizer, config = load_rows(args.data_path, args.model_name_or_path, max_length=args.max_length)
    lengths, target_counts = data["input_ids"].lengths(), data["targets"].scalars()
    folder, settings = claim_folder(args, __file__, data)

    torch.manual_seed(args.seed)
    model = load_decoder(args.model_name_or_path, config, tokenizer)
    start_training(model, dropout=not args.disable_dropout)
    packed = use_row_attention(model)
    net = rl.replicate(Loss(model), device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    usual_rate = 5e-5 if args.model_name_or_path else 1e-3
    peak = usual_rate if args.learning_rate is None else args.learning_rate
    optimizer = torch.optim.AdamW(rl.decay_param_groups(model, weight_decay=0.01), lr=peak, fused=True)
    start = rl.load_checkpoint(folder, model, optimizer)
    has_learnt = start >= min(20, args.max_steps)  # as the check below has passed by then

    for step in range(start, args.max_steps):
        # A step's rows, dropout and rate depend only on the seed and the step, so resuming needs nothing else.
        rl.seed_step(args.seed, step, rank)
        rows = rl.step_rows(step, size=len(data), batch_size=args.global_batch_size, seed=args.seed)
        targets = int(target_counts[rows].sum())  # over all ranks, so the split cannot change the update
        max_rows = args.per_device_train_batch_size
        parts = rl.cut_step(rows, lengths, rank=rank, world=world, max_rows=max_rows, packed=packed, device=device)

        step_loss = torch.zeros((), device=device)
        for part in parts:
            with rl.sync_gradients(net, part is parts[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(rl.pack(data, part).to(device)) / targets
                (loss * world).backward()  # DDP averages the ranks' gradients, but their shares must add up
            step_loss += loss.detach()
        step_loss = rl.stack_scalars(step_loss)[0]  # on a device that the process group serves
        dist.all_reduce(step_loss)

        norm = rl.clip_gradients(model.parameters(), max_norm=1.0)
        if not norm.isfinite():
            raise rl.UsageError(f"The gradient of step {step + 1} is not finite. Try a lower --learning_rate.")
        has_learnt = has_learnt or bool(norm > 0)
        if not has_learnt and step + 1 == min(20, args.max_steps):
            raise rl.UsageError("Nothing has been learnt: every gradient was zero. Does the loss use the model?")
        rl.set_lr(optimizer, rl.warmup_schedule(step, peak=peak, warmup=args.max_steps // 20, total=args.max_steps))
        optimizer.step()
        optimizer.zero_grad()

        done = step + 1
        rl.say(f"step {done}/{args.max_steps}  loss {step_loss:.4f}  grad_norm {norm:.6g}")
        if done % args.save_steps == 0 or done == args.max_steps:
            rl.save_checkpoint(folder, done, model, optimizer, tokenizer=tokenizer, settings=settings, keep=2)

    export_model(folder, model, tokenizer)
    rl.say(f"The model is in {folder / 'model'}")


if __name__ == "__main__":
    with clean_exit():  # prints a mistake as one message, without a traceback
        main(parse_settings(Args))
