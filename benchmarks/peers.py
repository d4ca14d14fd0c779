"""Time a transformers Trainer, or a subclass, step by step, counting the real tokens that it trains on."""

import json
import time
from itertools import pairwise

import torch
from transformers import TrainerCallback


def train_and_time(trainer, count_tokens, path):
    """Write the seconds and tokens of every step but the first to `path`. `count_tokens` is given each batch."""
    ends, tokens = [], [0]
    training_step = trainer.training_step

    def counting_step(model, batch, *args, **kwargs):
        tokens[-1] += int(count_tokens(batch))
        return training_step(model, batch, *args, **kwargs)

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            tokens.append(0)

    trainer.training_step = counting_step
    trainer.add_callback(Clock())
    trainer.train()
    path.write_text(json.dumps({"seconds": [end - start for start, end in pairwise(ends)], "tokens": tokens[1:-1]}))
