"""Sample groups of replies, with draws that depend on their seeds and not on what else is in the batch."""

import sys
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rawloop.distributed import any_rank, is_sharded
from rawloop.errors import UsageError
from rawloop.models.decoder import generating
from rawloop.models.rope import rope_reach
from rawloop.packing import to_device
from rawloop.sampling import weights
from rawloop.sampling.draw import Draw
from rawloop.sampling.graphs import can_record
from rawloop.sampling.kv_cache import Reply
from rawloop.sampling.paged_decoder import TOKENS_PER_READ, PagedDecoder
from rawloop.sampling.uncached import extends_states, takes_pages, uncached_logits
from rawloop.trees import shared_start

BELOW_ONE = 1 - 2**-24  # in fp32, a draw above this would become 1, which lies beyond every token's share
PREFILL_TOKENS = 8192  # a forward takes no more contexts once it has this many tokens, which bounds its memory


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
    context. As many replies run as fit `cache_gb` and `max_replies`, or else one group; a waiting group starts as soon
    as it fits. By default the cache may take half of a GPU's free memory, or 2 GB on other devices.

    The weights must not change while it is in use. With `synced`, as FSDP needs, every rank must run one to its end.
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
        cache_gb: float | None = None,
    ) -> None:
        if len(seeds) != len(prompts) or count < 1 or max_new_tokens < 1:
            raise UsageError("Sampling needs a seed for each prompt, and a count and max_new_tokens of at least 1.")
        if stop_strings and (tokenizer is None or isinstance(stop_strings, str) or not all(stop_strings)):
            raise UsageError("stop_strings must be a list of texts that are not empty, and needs the tokenizer.")
        self.model, self.seeds, self.count, self.synced = model, seeds, count, synced
        self.draw = Draw(temperature, top_k, top_p, repetition_penalty)
        self.max_new_tokens, self.max_length, self.max_replies = max_new_tokens, max_length, max(max_replies, count)
        self.stop_tokens = {*np.atleast_1d(model.generation_config.eos_token_id).tolist(), *stop_tokens} - {None}
        self.stop_strings, self.tokenizer = stop_strings, tokenizer
        # Every token has at least one byte. One token more, because decoding may drop a space at the start.
        self.look_back = 1 + max((len(text.encode()) for text in stop_strings), default=0)
        self.cache_gb, self.source = cache_gb, np.random.RandomState(0)  # seeding it again is quicker than a new one
        self.waiting = deque(enumerate(prompts))
        self.resuming: list[Reply] = []  # these need a prefill before their next token
        self.running: list[Reply] = []
        self.stopped: list[Reply] = []
        self.kept: set[Reply] = set()
        self.draws: dict[Reply, np.ndarray] = {}  # one for each token that the turn has room for
        self.decoder: PagedDecoder | None = None  # without it, every token reads its whole context again
        self.forwards: weights.Forwards | None = None  # set by the first run
        self.gathered: list[Any] = []

    @torch.no_grad()
    def run(self, *, at_least: int = 1, keep: Collection[Reply] = ()) -> list[Reply]:
        """Sample until `at_least` replies have stopped or none can run, and return those. At the end it returns none.

        Each has its `prompt`'s index, its `number`, its `turn`, its `context`, its `tokens` with their `logprobs`, and
        whether it `is_cut`. The next call drops its keys, unless it was given to `go_on` or is in that call's `keep`.
        """
        if self.decoder:
            for reply in {*self.stopped, *self.kept} - {*keep, *self.draws}:
                self.decoder.cache.release(reply)
        self.stopped, self.kept = [], {*keep} - {*self.draws}
        with generating(self.model), ExitStack() as at_the_end:
            at_the_end.callback(self._free)  # also after an error
            if self.synced and self.forwards is None:
                self._gather()
            takes_turns = self.synced and not self.gathered  # then each forward needs all the ranks
            with self.model.register_forward_pre_hook(_tell_other_ranks) if takes_turns else nullcontext():
                self._sample(max(at_least, 1))
            if self.stopped or self.kept:
                at_the_end.pop_all()
            while takes_turns and not (self.stopped or self.kept) and any_rank(False)[0]:
                self._idle_forward()
        return self.stopped

    def go_on(self, reply: Reply, context: Sequence[int]) -> None:
        """Give a reply that `run` has just returned or kept another turn, after `context`.

        That is usually its context, its tokens and some more. Only what follows their common start is computed.
        """
        if (reply not in self.kept and reply not in self.stopped) or reply in self.draws:
            raise UsageError("go_on takes a reply that the last call of run returned or kept, and takes it once.")
        context = self._checked(context)
        common = shared_start(reply.context + reply.tokens[:-1], context[:-1])  # the last token was never fed
        has_states = self.decoder and self.decoder.cache.states  # unlike keys, those cannot be cut back
        loses_states = has_states and (common < reply.cached or not extends_states(self.model))
        has_other_rope = rope_reach(self.model, reply.length - 1) != rope_reach(self.model, len(context))
        reply.cached = 0 if loses_states or has_other_rope else min(common, reply.cached)
        reply.context, reply.tokens, reply.logprobs, reply.is_cut = context, [], [], False
        reply.turn += 1
        self._seed(reply)
        self.resuming.append(reply)

    def _checked(self, context: Sequence[int]) -> list[int]:
        if not 0 < len(context) < self.max_length:
            raise UsageError(f"Cannot sample after {len(context)} tokens: a context needs one, and room for another.")
        return np.asarray(context).tolist()

    def _room(self, reply: Reply) -> int:
        return min(self.max_new_tokens, self.max_length - len(reply.context))

    def _seed(self, reply: Reply) -> None:
        self.source.seed([*self.seeds[reply.prompt], reply.number, *[reply.turn] * bool(reply.turn)])
        self.draws[reply] = np.minimum(self.source.random_sample(self._room(reply)), BELOW_ONE).astype(np.float32)

    def _gather(self) -> None:
        """Gather FSDP's blocks once, if they fit, and not again for every token."""
        self.gathered = weights.blocks_to_gather(self.model)
        for block in self.gathered:
            block.set_reshard_after_forward(False, recurse=False)
        if self.gathered:
            self._idle_forward()

    def _idle_forward(self) -> None:
        self.model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=self.model.device), use_cache=False)

    def _free(self) -> None:
        """The cache, the graphs and the gathered weights must be gone before a backward pass."""
        for block in self.gathered:
            block.set_reshard_after_forward(True, recurse=False)
            block.reshard()
        self.decoder, self.forwards, self.gathered = None, None, []

    def _sample(self, at_least: int) -> None:
        if self.forwards is None:
            is_paged = takes_pages(self.model)
            self.records = is_paged and can_record(self.model) and not any(map(is_sharded, self.model.parameters()))
            self.decoder = PagedDecoder(self.model, records=self.records) if is_paged else None
            self.forwards = weights.linear_forwards(self.model, records=self.records)
        with weights.using(self.forwards, records=self.records):
            while len(self.stopped) < at_least:
                if groups := self._admitted():
                    self._prefill(groups)
                elif self.decoder and self.running:
                    self._decode(self.decoder)
                else:
                    break

    def _admitted(self) -> list[list[Reply]]:
        """Return what the next prefill takes: replies that go on, each as a group of one, and then new groups."""
        groups, tokens, queue, self.resuming = list[list[Reply]](), 0, self.resuming, []
        held = len(self.running) + len(self.stopped) + len(self.kept)

        def admit(group: list[Reply]) -> bool:
            nonlocal tokens
            first, is_alone = group[0], not (groups or held)
            length = len(first.context) + self._room(first)
            if self.decoder and not self.decoder.cache.reserve(group, length, must=is_alone):
                self.decoder.cache.release(first)  # if all that wait kept their keys, none might ever fit
                return False
            groups.append(group)
            tokens += first.length - first.cached
            return True

        self.resuming = [reply for reply in queue if tokens >= PREFILL_TOKENS or not admit([reply])]
        while self.waiting and not self.resuming and tokens < PREFILL_TOKENS:
            if held + sum(map(len, groups)) + self.count > self.max_replies:
                break
            index, context = self.waiting[0][0], self._checked(self.waiting[0][1])
            if not admit([Reply(index, number, context) for number in range(self.count)]):
                break
            self.waiting.popleft()
            for reply in groups[-1]:
                self._seed(reply)
        return groups

    def _prefill(self, groups: list[list[Reply]]) -> None:
        replies, device = [reply for group in groups for reply in group], self.model.device
        if self.decoder:
            logits, cache = self.decoder.prefill(groups), self.decoder.cache
            # Only now is the size of a token's keys known, which is why the first group comes alone.
            cache.budget = cache.budget or (int(self.cache_gb * 1e9) if self.cache_gb else weights.spare_bytes(device))
        else:
            logits = uncached_logits(self.model, [first.context + first.tokens for first, *_ in groups])
            logits = logits[to_device(torch.tensor([at for at, group in enumerate(groups) for _ in group]), device)]
        arrays = self._uniform(replies, 1)[:, 0], self.draw.history(replies, max(reply.length for reply in replies))
        self._note(replies, self.draw(logits, *(to_device(torch.from_numpy(one), device) for one in arrays))[None])

    def _decode(self, decoder: PagedDecoder) -> None:
        replies, self.running, steps = self.running, [], 1
        if decoder.records or decoder.device.type != "cpu":
            steps = min(TOKENS_PER_READ, *(len(self.draws[reply]) - len(reply.tokens) for reply in replies))
            steps = min(steps, *(rope_reach(self.model, reply.length) - reply.length + 1 for reply in replies))
        drawn = decoder.decode(replies, self._uniform(replies, steps), self.draw, self.stop_tokens)
        for reply in replies:
            reply.cached += steps
        self._note(replies, drawn)

    def _uniform(self, replies: list[Reply], steps: int) -> np.ndarray:
        return np.array([self.draws[reply][len(reply.tokens) : len(reply.tokens) + steps] for reply in replies])

    def _note(self, replies: list[Reply], drawn: Tensor) -> None:
        numbers = drawn.cpu().permute(2, 1, 0)  # the only host read
        for reply, tokens, logprobs in zip(replies, numbers[0].long().tolist(), numbers[1].tolist(), strict=True):
            for token, logprob in zip(tokens, logprobs, strict=True):
                reply.tokens.append(token)
                reply.logprobs.append(logprob)
                if has_stopped := token in self.stop_tokens or self._ends_a_string(reply.tokens):
                    break
            if token in self.stop_tokens:  # the step saw that itself. After a string, the states have run ahead.
                reply.cached = min(reply.cached, reply.length - 1)
            reply.is_cut = not has_stopped and len(reply.tokens) == len(self.draws[reply])
            if has_stopped or reply.is_cut:
                self.stopped.append(reply)
                del self.draws[reply]
            elif self.decoder and reply.length <= rope_reach(self.model, reply.length - 1):
                self.running.append(reply)
            else:  # it has no keys, or they were rotated for a shorter row
                reply.cached = 0
                self.resuming.append(reply)

    def _ends_a_string(self, tokens: list[int]) -> bool:
        if not self.stop_strings:
            return False
        tail = self.tokenizer.decode(tokens[-self.look_back :])
        return any(text in tail for text in self.stop_strings)


def _tell_other_ranks(*_: Any) -> None:
    any_rank(True)
