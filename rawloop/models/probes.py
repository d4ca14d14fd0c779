"""Find out, with a few tiny forwards before training, which quicker paths give a model's own results."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from rawloop.attention import without_cudnn_attention
from rawloop.checkpoint.adapters import stock_model
from rawloop.errors import UsageError, say
from rawloop.loss import Head, leaves_of
from rawloop.models.forward import hidden_states, is_bare, label_logits, output_layer, run_language_model, token_model
from rawloop.models.layer_offload import on_the_accelerator
from rawloop.models.mixers import RECURRENT_KINDS, mix_by_row, mixers_of
from rawloop.models.row_attention import BACKENDS, attention_of, bias_one_group, is_flat, set_attention
from rawloop.packing import Packed, pack_aligned, with_tree
from rawloop.precision import autocast_to_fit, narrowest_type

# Their tokens meet only through plain attention. In other encoder-decoders, windows or experts' capacities depend on
# the length of the sequence, which a short probe would not show.
FLAT_ENCODER_DECODERS = ("mbart", "bart", "marian", "pegasus", "t5", "mt5")
# In layers of other kinds, such as sparse attention, what a token sees depends on the length of the sequence.
FLAT_KINDS = {"full_attention", "sliding_attention", "mlp", "moe", *RECURRENT_KINDS}
MAX_LAYERS_PROBED_WHOLE = 8
FIRST, OTHER_FIRST, SECOND = [4, 5, 6, 7], [4, 5, 9, 9], [9, 7, 5]


def use_row_attention(model: Any) -> bool:
    """Let the model take its rows end to end if it then gives the same results. Say which it does, and return that.

    Call it before sharding. The model's ordinary forward, `generate` and saved files stay as they were. It also turns
    off cuDNN's attention in this process, because that is slow whenever the rows' lengths change.
    """
    if obstacle := try_row_attention(model):
        say(f"Rows are sorted by length and padded, because {type(stock_model(model)).__name__} {obstacle}.")
    else:
        say("Rows run end to end without padding, and each attends only to itself.")
    return obstacle is None


def try_row_attention(model: Any) -> str | None:
    """As `use_row_attention`, but silent: return what stands in the way, or None if the model has been switched."""
    model = stock_model(model)
    # Switched off for the whole process, because a recomputed layer must get the same kernel in the backward pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not _reads_tokens(model):
        return "is not a transformers model that runs on tokens alone"
    if is_flat(model):
        return None
    with ExitStack() as undo:
        undo.enter_context(mix_by_row(model))  # in all layers, though the probes may run only the first
        with _probing(model):
            obstacle = _declared_obstacle(model) or _try_flat(model, undo)
        if not obstacle:
            undo.pop_all()
    return obstacle


def refuse_non_causal(model: Any) -> None:
    with _probing(model):
        first, other = (hidden_states(model, _batch(model, row)) for row in (FIRST, OTHER_FIRST))
    if not _is_unchanged(model, first[:2], other[:2]):
        raise UsageError(f"{type(model).__name__} lets tokens see later ones: it is not a causal model.")


def output_head(model: Any) -> Head:
    """Return what turns `hidden_states` into a language model's own logits. Call it before sharding."""
    model = token_model(model)
    layer = output_layer(model)
    fed: list[Tensor] = []

    def feed_known_values(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if output.shape[:-1].numel() != len(FIRST):
            raise UsageError(
                f"{type(model).__name__} does not predict one token at each position, so it cannot be used."
            )
        # An untrained model's own logits are so small that a cap would pass unnoticed.
        levels = torch.tensor([0.0, 2**-6, 2**20, -20.0], device=output.device).view(-1, 1)
        fed.append(levels * torch.linspace(1, 2, output.shape[-1], device=output.device))
        return fed[-1].view(output.shape).clone()

    with _probing(model), layer.register_forward_hook(feed_known_values):
        logits = run_language_model(model, _batch(model, FIRST)).logits.flatten(0, -2).float()
    if logits.shape == fed[0].shape:
        shift = model.final_logits_bias.to(logits.device) if hasattr(model, "final_logits_bias") else 0
        scale = float(f"{float((logits[1, 0] - logits[0, 0]) / fed[0][1, 0]):.7g}")
        cap = float(logits[2, 0]) if logits[2, 0] == logits[2, -1] else None
        if cap and abs(small := scale * 2**-6 / cap) < 1:
            scale = cap * math.atanh(small) * 2**6  # without the little that the cap took off
        scale = 1.0 if abs(scale - 1) < 1e-4 else scale
        head = _HeadWithShift(layer, scale, cap, model) if isinstance(shift, Tensor) else Head(layer, scale, cap)
        if torch.allclose(head.finish(fed[0] + shift), logits, rtol=1e-4, atol=1e-4) and (
            head.is_linear() or type(head) is Head
        ):
            return head
    say(f"{type(model).__name__} changes its logits in a way of its own, so a micro-batch's are all held at once.")
    return _HeadThroughModel(layer, model=model)


@dataclass
class _HeadWithShift(Head):
    """The BART family adds a buffer of its own to the logits."""

    model: Any = None

    @property
    def bias(self) -> Tensor:
        shift = self.model.final_logits_bias.flatten()
        return shift if self.layer.bias is None else self.layer.bias + shift


@dataclass
class _HeadThroughModel(Head):
    """Lets the model itself finish the logits, by running it on one token with the layer's input replaced."""

    model: Any = None

    def is_linear(self) -> bool:
        return False

    def slice_size(self) -> int:
        return 2**62  # under FSDP each forward is a collective, so every rank must make just one

    def __call__(self, hidden: Tensor) -> Tensor:
        with self.layer.register_forward_pre_hook(lambda layer, inputs: hidden[None]):
            return run_language_model(self.model, _batch(self.model, FIRST[:1])).logits[0].float()


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    # Some layers remember what they last saw: NLLB's router would keep the probe's few tokens as its capacity.
    settings = {m: {name: v for name, v in vars(m).items() if isinstance(v, int | float)} for m in model.modules()}
    model.eval()
    layers, kept = _layers_and_samples(model)
    everything = layers._modules
    try:
        layers._modules = dict(list(everything.items())[:kept])
        with (
            on_the_accelerator(model),
            autocast_to_fit(model.parameters(), model.device),
            without_cudnn_attention(),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),  # no probe is worth compiling
        ):
            yield
    finally:
        layers._modules = everything
        for module, values in settings.items():
            for name, value in values.items():  # `training` is one of them
                setattr(module, name, value)


def _layers_and_samples(model: Any) -> tuple[nn.Module, int]:
    """Return a deep decoder's list of layers, and how many of the first ones show every kind of layer that it has.

    The probes run only those, so that they neither read nor multiply the whole of a large model.
    """
    body = model.get_decoder() if hasattr(model, "get_decoder") and not model.config.is_encoder_decoder else model
    layers = getattr(body, "layers", None)
    if not isinstance(layers, nn.ModuleList) or len(layers) <= MAX_LAYERS_PROBED_WHOLE:
        return nn.ModuleList(), 0
    declared = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(kind, *map(type, layer.modules())) for kind, layer in zip(declared, layers, strict=False)]
    return layers, max(2, 1 + max(map(kinds.index, kinds)))


def may_skip_weights(model: Any) -> bool:
    """Whether some forward might leave a trained weight unused, which DDP must then search for.

    That is so for experts, for layers that are dropped at random, and for parts such as a vision tower or a pooler.
    A module that does not run on tokens alone cannot be tried here, so for that it is assumed.
    """
    model = stock_model(model)
    if not _reads_tokens(model) or _has_experts(model) or any(vars(part).get("layerdrop") for part in model.modules()):
        return True
    layers, kept = _layers_and_samples(model)
    unprobed = [weight for layer in [*layers.children()][kept:] for weight in layer.parameters()]
    unused = {weight for weight in model.parameters() if weight.requires_grad} - set(unprobed)
    # Only the graph's shape is wanted, so it need not hold on to any tensor.
    with _probing(model), torch.enable_grad(), saved_tensors_hooks(lambda _: None, torch.as_tensor):
        output = _outputs(model, _batch(model, FIRST))
    head = model.get_output_embeddings()
    return bool(unused - leaves_of(output) - set(head.parameters() if head else ()))


def _reads_tokens(model: Any) -> bool:
    if not isinstance(model, PreTrainedModel) or model.main_input_name != "input_ids":
        return False
    return not (is_bare(model) and (model.config.is_encoder_decoder or model.config.sub_configs))  # T5 and CLIP


def _outputs(model: Any, batch: Packed) -> Tensor:
    is_classifier = model.get_output_embeddings() is None and not is_bare(model)
    return (label_logits if is_classifier else hidden_states)(model, batch)


def _batch(model: Any, *rows: list[int]) -> Packed:
    """Return rows with a target at every token, or one for each row if the model classifies whole texts."""
    targets = [row[:1] for row in rows] if type(model).__name__.endswith("ForSequenceClassification") else rows
    batch = with_tree(pack_aligned(rows, targets, range(len(rows))))
    if model.config.is_encoder_decoder:
        batch = replace(batch, source=pack_aligned([[*row, 8] for row in rows], [[]] * len(rows), batch.rows))
    return batch.to(model.device)


def _has_experts(model: Any) -> bool:
    return any("expert" in name for name, _ in model.named_modules())


def _rounding(model: Any, result: Tensor) -> float:
    """Return how far two ways of computing `result` may differ. With TF32, products are only as exact as in fp16."""
    dtype = narrowest_type(model.parameters())
    if dtype == torch.float32 and result.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16
    return max(4e-4, 8 * torch.finfo(dtype).eps) * float(result.abs().max())


def _is_unchanged(model: Any, before: Tensor, after: Tensor) -> bool:
    """In 16 bits a leak could pass for rounding, so it is sought by changing tokens that should not be seen."""
    # Other tokens change how many an expert gets, and with that a GPU's choice of kernel.
    rounds_anew = not before.is_cpu and _has_experts(model)
    tolerance = _rounding(model, before) if rounds_anew else 1e-4 * float(before.abs().max())
    return torch.allclose(before, after, atol=tolerance)


def _try_flat(model: Any, undo: ExitStack) -> str | None:
    first, second = (_outputs(model, _batch(model, row)) for row in (FIRST, SECOND))

    undo.callback(set_attention, model, attention_of(model))
    set_attention(model, BACKENDS[attention_of(model)])
    for layer in (module for module in model.modules() if hasattr(module, "has_relative_attention_bias")):
        undo.enter_context(layer.register_forward_pre_hook(bias_one_group, with_kwargs=True))
    try:
        batch = _batch(model, FIRST, SECOND)
        together, other = _outputs(model, batch), _outputs(model, _batch(model, OTHER_FIRST, SECOND))
        branching = _outputs(model, _batch(model, FIRST, OTHER_FIRST))  # these start alike, so they may run as a tree
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        return f"fails on rows that lie end to end ({type(error).__name__}: {str(error).splitlines()[0][:120]})"
    if not batch.layout.mixers.issuperset(mixers_of(model)):  # a faint state could pass for rounding below
        return "does not tell its recurrent layers where the rows end"
    if not _is_unchanged(model, together[len(first) :], other[len(first) :]):
        return "lets a row see the one before it"
    if not torch.allclose(together, torch.cat([first, second]), atol=_rounding(model, first)):
        return "gives other results for rows that lie end to end"
    if not torch.allclose(branching, torch.cat([first, other[: len(first)]]), atol=_rounding(model, first)):
        return "gives other results for rows that share their start"
    if _has_window(model.config.get_text_config()) and not any(batch.layout.windows):
        return "does not tell its attention function about its sliding window"
    return None


def _declared_obstacle(model: Any) -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder and model.config.model_type not in FLAT_ENCODER_DECODERS:
        return f"is none of the encoder-decoders that can do without ({', '.join(FLAT_ENCODER_DECODERS)})"
    if unusual := set(getattr(config, "layer_types", None) or ()) - FLAT_KINDS:
        return f"has layers of the kind {min(unusual)}"
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 begins that only after thousands of tokens
        return "scales its attention by a token's place in the batch"
    if not getattr(model, "_can_set_attn_implementation", lambda: True)():
        return "has no attention function that can be replaced"
    if attention_of(model) not in BACKENDS:
        return f"was loaded with {attention_of(model)}"
    return None


def _has_window(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None)
    return any("sliding" in kind for kind in kinds) if kinds else bool(getattr(config, "sliding_window", None))
