"""Draw one reply at a time, with no cache and no batch."""

import numpy as np
import torch


@torch.no_grad()
def draw_plainly(model, context, seed, number, length, temperature, turn=0):
    tokens = list(context)
    for uniform in np.random.RandomState([*seed, number, turn] if turn else [*seed, number]).random_sample(length):
        chances = (model(torch.tensor([tokens]), use_cache=False).logits[0, -1].double() / temperature).softmax(-1)
        tokens.append(int((chances.cumsum(0) <= uniform).sum()))
        if tokens[-1] in model.generation_config.eos_token_id:
            break
    return tokens[len(context) :]
