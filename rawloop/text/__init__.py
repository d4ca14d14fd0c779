"""Stock transformers models up to their head, and the rows, decoding and metrics of the text recipes."""

import sys

from rawloop.models import xla_buckets as buckets
from rawloop.models.decoder import load_decoder, prompt_tokens
from rawloop.models.forward import hidden_and_router_loss, hidden_states, label_logits
from rawloop.models.probes import may_skip_weights, output_head, use_row_attention
from rawloop.sampling.sampler import Sampler, sample_groups
from rawloop.sampling.stock_generate import continue_prompts
from rawloop.text.continuations import sample_continuations
from rawloop.text.labelled_rows import labels_of, pack_labelled
from rawloop.text.logged_samples import sample_replies, sample_steered
from rawloop.text.rl import answers, episodes, rewards

# These four are public under this package, as `os.path` is under `os`, wherever their files lie.
for _name, _module in {"answers": answers, "buckets": buckets, "episodes": episodes, "rewards": rewards}.items():
    sys.modules[f"{__name__}.{_name}"] = _module

__all__ = [
    "Sampler",
    "continue_prompts",
    "hidden_and_router_loss",
    "hidden_states",
    "label_logits",
    "labels_of",
    "load_decoder",
    "may_skip_weights",
    "output_head",
    "pack_labelled",
    "prompt_tokens",
    "sample_continuations",
    "sample_groups",
    "sample_replies",
    "sample_steered",
    "use_row_attention",
]
