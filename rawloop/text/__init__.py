"""Stock transformers models up to their head, and the rows, decoding and metrics of the text recipes."""

from rawloop.models.continuing import continue_prompts
from rawloop.models.decoder import load_decoder, prompt_tokens
from rawloop.models.forward import hidden_and_router_loss, hidden_states, label_logits
from rawloop.models.probes import may_skip_weights, output_head, use_row_attention
from rawloop.text.labelling import labels_of, pack_labelled
from rawloop.text.replies import Sampler, sample_groups
from rawloop.text.sampling import sample_replies, sample_steered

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
    "sample_groups",
    "sample_replies",
    "sample_steered",
    "use_row_attention",
]
