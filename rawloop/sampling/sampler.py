"""Sample groups of replies, with draws that depend on their seeds and not on what else is in the batch."""

import sys
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rawloop.distributed import any_rank
from rawloop.errors import UsageError
from rawloop.models.decoder import generating
from rawloop.models.rope import rope_reach
from rawloop.models.row_attention import is_flat
from rawloop.packing import to_device
from rawloop.sampling.draw import Draw
from rawloop.sampling.kv_cache import Reply, SharedDecoder
from rawloop.sampling.padded_cache import padded_decoder
from rawloop.sampling.thin_products import products_in_blocks
from rawloop.trees import shared_start

BELOW_ONE = 1 - 2**-24  # in fp32, a draw above this would become 1, which lies beyond every token's share
# Tokens between two host reads. With more, a GPU waits less often, but decodes longer for replies that have stopped.
TOKENS_PER_READ = 8


def sample_groups(
    model: Any,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    *,
    count: int,
    max_new_tokens: int,
    temperature: float = 1.0,
    synced: bool = False,
    **options: Any,
) -> list[list[list[int]]]:
    """Return `count` replies for each prompt, each up to and with the token that stopped it.

    It runs a `Sampler`, which takes the same arguments, for one turn.
    """
    options |= {"count": count, "max_new_tokens": max_new_tokens, "temperature": temperature, "synced": synced}
    sampler, groups = Sampler(model, prompts, seeds, **options), [[list[int]()] * count for _ in prompts]
    while stopped := sampler.run():
        for reply in stopped:
            groups[reply.prompt][reply.number] = reply.tokens
    return groups


class Sampler:
    """Samples `count` replies to each prompt. A reply that has stopped can go on from its cached keys.

    Tokens come from the model's own distribution at this temperature (0 for the likeliest), whatever its generation
    config says. A reply's random numbers depend only on its prompt's entry in `seeds`, its number and its turn.

    A turn ends with one of the model's stop tokens or of `stop_tokens`, or with the token that completes one of
    `stop_strings`, which need the `tokenizer`. It is cut at `max_new_tokens`, or where it reaches `max_length` with its
    context. At most `max_replies` are held at once, or else one group; a waiting group starts as soon as it fits.
    With `synced`, as FSDP needs, every rank must run a sampler to its end.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[Sequence[int]],
        *,
        count: int,
        max_new_tokens: int,
        temperature: float = 1.0,
        synced: bool = False,
        max_replies: int = sys.maxsize,
        max_length: int = sys.maxsize,
        stop_tokens: Collection[int] = (),
        stop_strings: Sequence[str] = (),
        tokenizer: Any = None,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
    ) -> None:
        if len(seeds) != len(prompts) or count < 1 or max_new_tokens < 1:
            raise UsageError("Sampling needs a seed for each prompt, and a count and max_new_tokens of at least 1.")
        if stop_strings and (tokenizer is None or isinstance(stop_strings, str) or not all(stop_strings)):
            raise UsageError("stop_strings must be a list of texts that are not empty, and needs the tokenizer.")
        self.model, self.seeds, self.count, self.synced = model, seeds, count, synced
        self.draw = Draw(temperature, top_k, top_p, repetition_penalty)
        self.max_new_tokens, self.max_length, self.max_replies = max_new_tokens, max_length, max(max_replies, count)
        self.stop_tokens = {*np.atleast_1d(model.generation_config.eos_token_id).tolist(), *stop_tokens}
        self.stop_strings, self.tokenizer = stop_strings, tokenizer
        # Every token has at least one byte. One token more, because decoding may drop a space at the start.
        self.look_back = 1 + max((len(text.encode()) for text in stop_strings), default=0)
        self.decoder: Any = SharedDecoder(model, count) if is_flat(model) and _only_attends(model) else None
        self.waiting = deque(enumerate(prompts))
        self.resuming: list[Reply] = []
        self.running: list[Reply] = []
        self.stopped: list[Reply] = []
        self.draws: dict[Reply, np.ndarray] = {}  # one for each token that the turn has room for

    @torch.no_grad()
    def run(self, *, at_least: int = 1) -> list[Reply]:
        """Sample until `at_least` replies have stopped or none can run, and return those. At the end it returns none.

        Each has its `prompt`'s index, its `number`, its `turn`, its `context`, its `tokens`, and whether it `is_cut`.
        Its keys are dropped by the next call, unless it was given to `go_on`.
        """
        self.stopped = []
        with generating(self.model), products_in_blocks(self.model), ExitStack() as hooks:
            if self.synced:
                hooks.enter_context(self.model.register_forward_pre_hook(_tell_other_ranks))
            self.decoder = self.decoder or padded_decoder(self.model, self.count)  # here, as it may run the model
            while not (self.stopped and self.decoder.can_join and len(self.stopped) >= at_least):
                if self.stopped and not (self.running or self.resuming):
                    break
                if fresh := self.resuming or self._next_groups():
                    self._begin(fresh)
                elif self.running:
                    self._decode()
                else:
                    break
            hooks.close()
            while self.synced and not self.stopped and any_rank(False)[0]:  # the others still need this rank's shards
                self.model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=self.model.device), use_cache=False)
        return self.stopped

    def go_on(self, reply: Reply, context: Sequence[int]) -> None:
        """Give a reply that `run` has just returned another turn, after `context`.

        That is usually its context, its tokens and some more. Only what follows their common start is computed.
        """
        if reply not in self.stopped or reply in self.resuming:
            raise UsageError("go_on takes a reply that the last call of run returned, and takes it once.")
        context = self._checked(context)
        reply.cached = shared_start(reply.context + reply.tokens[:-1], context[:-1])  # the last token was never fed
        if rope_reach(self.model, reply.length - 1) != rope_reach(self.model, len(context)):
            reply.cached = 0
        reply.shared, reply.turn = min(reply.shared, reply.cached), reply.turn + 1
        reply.context, reply.tokens, reply.logprobs, reply.is_cut = context, [], [], False
        self.resuming.append(reply)

    def _checked(self, context: Sequence[int]) -> list[int]:
        if not 0 < len(context) < self.max_length:
            raise UsageError(f"Cannot sample after {len(context)} tokens: a context needs one, and room for another.")
        return np.asarray(context).tolist()

    def _next_groups(self) -> list[Reply]:
        held, fresh = len(self.running) + len(self.stopped), list[Reply]()
        while self.waiting and held + len(fresh) + self.count <= self.max_replies:
            if held and not self.decoder.can_join:
                break
            index, prompt = self.waiting.popleft()
            context = self._checked(prompt)
            fresh += [Reply(index, number, context, len(context)) for number in range(self.count)]
        return fresh

    def _begin(self, fresh: list[Reply]) -> None:
        source = np.random.RandomState(0)  # seeding one again is much quicker than making one
        for reply in (reply for reply in fresh if not reply.tokens):  # the others are read again in mid-turn
            source.seed([*self.seeds[reply.prompt], reply.number, *[reply.turn] * bool(reply.turn)])
            room = min(self.max_new_tokens, self.max_length - len(reply.context))
            self.draws[reply] = np.minimum(source.random_sample(room), BELOW_ONE).astype(np.float32)
        logits, self.resuming = self.decoder.begin(fresh, self.running + self.stopped), []
        self._note(fresh, [self.draw(logits, self._uniform(fresh, 1)[0], self._history(fresh))])

    def _decode(self) -> None:
        replies, self.running = self.decoder.keep(self.running, self.stopped), []
        room = min(len(self.draws[reply]) - len(reply.tokens) for reply in replies)
        room = min(room, *(rope_reach(self.model, reply.length) - reply.length + 1 for reply in replies))
        tokens, drawn = to_device(torch.tensor([reply.tokens[-1] for reply in replies]), self.model.device), []
        one_by_one = tokens.is_cpu or self.draw.repetition_penalty != 1
        for uniform in self._uniform(replies, 1 if one_by_one else min(TOKENS_PER_READ, room)):
            drawn.append(self.draw(self.decoder.step(tokens), uniform, self._history(replies)))
            tokens = drawn[-1][0]
        self._note(replies, drawn)

    def _history(self, replies: list[Reply]) -> Tensor | None:
        if self.draw.repetition_penalty == 1:
            return None
        width = max(reply.length for reply in replies)
        rows = [np.resize(reply.context + reply.tokens, width) for reply in replies]
        return to_device(torch.from_numpy(np.stack(rows)), self.model.device)

    def _uniform(self, replies: list[Reply], steps: int) -> Tensor:
        coming = [self.draws[reply][len(reply.tokens) : len(reply.tokens) + steps] for reply in replies]
        return to_device(torch.from_numpy(np.stack(coming, 1)), self.model.device)

    def _note(self, replies: list[Reply], drawn: list[tuple[Tensor, Tensor]]) -> None:
        pairs = torch.stack([torch.stack([tokens.float(), logprobs], 1) for tokens, logprobs in drawn], 1)
        for reply, steps in zip(replies, pairs.tolist(), strict=True):  # the only host read
            for number, logprob in steps:
                reply.tokens.append(token := int(number))
                reply.logprobs.append(logprob)
                if has_stopped := token in self.stop_tokens or self._ends_a_string(reply.tokens):
                    break
            reply.is_cut = not has_stopped and len(reply.tokens) == len(self.draws[reply])
            if has_stopped or reply.is_cut:
                self.stopped.append(reply)
                del self.draws[reply]
            elif reply.length > rope_reach(self.model, reply.length - 1):  # its keys were rotated for a shorter row
                reply.cached = reply.shared = 0
                self.resuming.append(reply)
            else:
                self.running.append(reply)
        if self.resuming and not self.decoder.can_join:
            self.resuming, self.running = self.resuming + self.running, []

    def _ends_a_string(self, tokens: list[int]) -> bool:
        tail = self.tokenizer.decode(tokens[-self.look_back :]) if self.stop_strings else ""
        return any(text in tail for text in self.stop_strings)


def _tell_other_ranks(*_: Any) -> None:
    any_rank(True)


def _only_attends(model: Any) -> bool:
    """Whether the model has neither recurrent layers nor attention sinks, which `SharedDecoder` does not know."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    has_sinks = any(name.endswith("sinks") for name, _ in model.named_parameters())
    mixers = sys.modules.get("rawloop.models.mixers")
    return not (kinds - {"full_attention", "sliding_attention"} or has_sinks or (mixers and mixers.mixers_of(model)))
