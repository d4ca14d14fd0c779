"""The sampler's speed, and what its replayed step leaves to the host. Weights are random, so nothing is downloaded.

python benchmarks/sampling.py host                  # shapes, and the host's time a token; it needs no GPU
python benchmarks/sampling.py speed --device cuda   # Qwen3 0.6B in bf16: 128 replies of 512 tokens
python benchmarks/sampling.py speed --case chat-lora --replies 16 --tokens 32 --threads 2

In `speed`, every reply has the full length, and the time includes the prompts and the recording of graphs.
"""

import time
from functools import partial
from unittest.mock import patch

import torch
import transformers
from harness import options, spread
from step_cases import CASES, config_of

from rawloop.models.probes import try_row_attention
from rawloop.sampling import graphs
from rawloop.sampling.paged_decoder import PagedDecoder
from rawloop.text import sample_groups

GROUP, PROMPT = 8, 100
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"head_dim": 8, "vocab_size": 300}


def sample(model, args):
    prompts = torch.randint(3, 256, (args.replies // GROUP, PROMPT), generator=torch.manual_seed(0)).tolist()
    seeds = [[at] for at in range(len(prompts))]
    return sample_groups(model, prompts, seeds, count=GROUP, max_new_tokens=args.tokens)


def sample_plainly(model, args):
    with patch.dict(graphs.RECORDERS, clear=True):
        sample(model, args)


def generate(model, args):
    prompts = torch.randint(3, 256, (args.replies, PROMPT), device=model.device)
    draw = {"do_sample": True, "top_k": 0, "max_new_tokens": args.tokens}
    model.generate(prompts, attention_mask=torch.ones_like(prompts), **draw).tolist()


def seconds_of(function, *args, clock=time.perf_counter):
    start = clock()
    function(*args)
    return clock() - start


def speed(args):
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    with torch.device(args.device):
        config = config_of(CASES[args.case], **(NARROW if args.narrow else {}))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    try_row_attention(model)
    loops = {"rawloop": sample, "rawloop without graphs": sample_plainly, "transformers' generate": generate}
    if args.device == "cpu":
        del loops["rawloop without graphs"]
    else:
        sample(model, args)  # CUDA loads its kernels at their first use
    rounds = [[seconds_of(loop, model, args) for loop in loops.values()] for _ in range(args.rounds)]
    print("| Sampler | Tokens a second | rawloop's speed |\n|---|---|---|")
    for at, name in enumerate(loops):
        rates = [args.replies * args.tokens / seconds[at] for seconds in rounds]
        print(f"| {name} | {spread(rates, 0)} | {spread([seconds[at] / seconds[0] for seconds in rounds])} |")


def host_round(model, args):
    """The plain step stands in for a replay. Its time is left out, as is that of the prefills and the recording."""
    left_out, replays, shapes, cpu_seconds = [], [], [], partial(seconds_of, clock=time.thread_time)

    def record(step):
        shapes.append(result := step())
        return lambda: replays.append(cpu_seconds(lambda: result.copy_(step()))), result

    def apart(method):
        def timed(*given):
            start, before = time.thread_time(), len(replays)
            result = method(*given)
            del replays[before:]
            left_out.append(time.thread_time() - start)
            return result

        return timed

    with (
        patch.dict(graphs.RECORDERS, cpu=lambda: record),
        patch.object(graphs.Graphs, "_checked", apart(graphs.Graphs._checked)),
        patch.object(PagedDecoder, "prefill", apart(PagedDecoder.prefill)),
    ):
        whole = cpu_seconds(sample, model, args)
    return len(shapes), 1e3 * (whole - sum(left_out) - sum(replays)) / len(replays)


def host(args):
    model = transformers.AutoModelForCausalLM.from_config(config_of(CASES[args.case], **NARROW)).eval()
    try_row_attention(model)
    model.config.num_hidden_layers = 1  # the host still has all the modules to look after, but only one layer runs
    print("| Replies | Shapes recorded | The host's ms a token |\n|---|---|---|")
    for name, stop in (("all of the full length", None), ("ending at random", 2)):
        model.generation_config.eos_token_id = stop
        shapes, times = zip(*(host_round(model, args) for _ in range(args.rounds)), strict=True)
        print(f"| {args.replies} of up to {args.tokens} tokens, {name} | {max(shapes)} | {spread(times)} |")


if __name__ == "__main__":
    given = options(__doc__, "part", case="0.6b", replies=128, tokens=512, narrow=0)
    torch.set_num_threads(given.threads)
    {"host": host, "speed": speed}[given.part](given)
