"""Run a stock transformers model on a `Packed` batch: flat if `use_row_attention` allowed that, else padded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rawloop.attention import RowLayout
from rawloop.checkpoint.adapters import stock_model
from rawloop.errors import UsageError
from rawloop.models.rope import rope_by_mask, rope_by_row, rope_reach
from rawloop.models.row_attention import flat_arguments, flat_inputs, is_flat
from rawloop.packing import Packed, Tree, tree_by_kind

# For each family of encoders, the module that holds all its layers.
LAYER_STACKS = dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra"], "encoder")
LAYER_STACKS["distilbert"] = "transformer"


def hidden_states(model: Any, batch: Packed) -> Tensor:
    """Return what a language model's output layer reads at each of the batch's targets, as `[targets, width]`.

    For a model with no head, as `AutoModel` loads it, that is its last hidden state. Call it inside the forward of the
    module that DDP or FSDP wraps. No logits are computed.
    """
    model = token_model(model)
    if is_bare(model):
        return _at_targets(_run_padded(model, batch).last_hidden_state, batch)
    return _run_up_to_head(model, batch, with_router_loss=False)[0]


def hidden_and_router_loss(model: Any, batch: Packed) -> tuple[Tensor, Tensor | float]:
    """As `hidden_states`, together with the loss that balances a mixture of experts, or 0 if there is none.

    There is one in training if the config sets `output_router_logits`. It is the model's own, with the model's weight,
    times the batch's targets, so that it can be added to a summed loss. It measures how evenly this batch's tokens
    were routed, so unlike every other loss it depends on how a step is cut.
    """
    stock = token_model(model)
    return _run_up_to_head(stock, batch, with_router_loss=model.training and wants_router_loss(stock.config))


def token_model(model: Any) -> Any:
    """Return the stock model, or refuse one that these helpers cannot run."""
    model = stock_model(model)
    if getattr(model, "main_input_name", None) != "input_ids":
        raise UsageError(f"This helper needs a transformers model that reads tokens, not a {type(model).__name__}.")
    return model


def is_bare(model: Any) -> bool:
    """Whether it is a model without a head, such as `BertModel`."""
    return model.base_model is model and type(model).__name__.endswith("Model")


def wants_router_loss(config: Any) -> bool:
    return any(getattr(part, "output_router_logits", False) for part in (config, config.get_text_config()))


def shares_starts(model: Any) -> bool:
    """Whether a causal model computes the start that rows have in common only once."""
    # A router's loss counts the tokens that it sees, so sharing them would change it.
    return is_flat(model) and not wants_router_loss(model.config)


def tree_for(model: Any, batch: Packed) -> Tree | None:
    """Return the batch's prefix tree if the model is to run on that, in place of the separate rows."""
    shares = batch.tree is not None or batch.branch_lengths is not None
    if not shares or batch.padded_inputs or batch.source is not None or batch.token_type_ids is not None:
        return None
    if not is_flat(model) or model.config.model_type in LAYER_STACKS:
        return None
    if wants_router_loss(model.config):  # it counts the tokens that it sees, so sharing them would change it
        batch = replace(batch, tree=None)
    is_causal = next((part.is_causal for part in model.get_decoder().modules() if hasattr(part, "is_causal")), False)
    return tree_by_kind(batch, partial(rope_reach, model)) if is_causal else None


def _own_rope(model: Any, batch: Packed) -> AbstractContextManager[Any]:
    if "attention_mask" in batch.padded_inputs:
        return rope_by_mask(model, batch.padded_inputs["attention_mask"])
    is_padded = batch.padded_inputs or not is_flat(model)
    return rope_by_row(model, batch.path_lengths(), None if is_padded else batch.layout.query_rows)


def _run_up_to_head(model: Any, batch: Packed, *, with_router_loss: bool) -> tuple[Tensor, Tensor | float]:
    seen: list[Tensor] = []
    if tree := tree_for(model, batch):
        batch = replace(tree.tokens, target_positions=tree.places[batch.target_positions])
    # Each family weighs its router losses in its own way, and adds them only to a loss of its own. So it is given two
    # labels and constant logits, and the constant is taken off again.
    labels = batch.input_ids.new_zeros((1, 2 * with_router_loss))

    def take_input(layer: Any, inputs: tuple[Tensor]) -> Tensor:
        # Taking it here, and not from the body's output, keeps any scaling that the model does in between.
        seen.append(inputs[0])
        # The layer is left with no rows to multiply. Autocast would still copy its weight.
        stack.enter_context(torch.autocast(inputs[0].device.type, enabled=False))
        return inputs[0].detach()[..., :0, :].to(layer.weight.dtype)

    def give_constant_logits(layer: Any, inputs: Any, output: Tensor) -> Tensor:
        return torch.zeros((*labels.shape, output.shape[-1]), device=output.device)

    with ExitStack() as stack:
        stack.enter_context(_own_rope(model, batch))
        stack.enter_context(output_layer(model).register_forward_pre_hook(take_input))
        if with_router_loss:
            stack.enter_context(output_layer(model).register_forward_hook(give_constant_logits))
        output = run_language_model(model, batch, **({"labels": labels} if with_router_loss else {}))
    flat = is_flat(model) and not batch.padded_inputs
    places = batch.target_positions if flat else batch.padded_index()[batch.target_positions]
    hidden = seen[0].flatten(0, -2).index_select(0, places)
    if not with_router_loss:
        return hidden, 0.0
    return hidden, (output.loss - nn.functional.cross_entropy(output.logits[0], labels[0])) * len(batch.targets)


def output_layer(model: Any) -> Any:
    if (layer := model.get_output_embeddings()) is None:
        raise UsageError(f"{type(model).__name__} has no output layer over a vocabulary.")
    return layer


def run_language_model(model: Any, batch: Packed, **options: Any) -> Any:
    """Return the model's own output, with logits at every position of a flat or a padded batch."""
    options["use_cache"] = False
    if batch.padded_inputs:
        return model(**batch.padded_inputs, **options)
    if batch.source is not None:
        return _run_encoder_decoder(model, batch.source, batch, options)
    if not is_flat(model):
        # Padding that follows a causal row is never seen, so only a router needs a mask.
        inputs = (
            _padded_with_mask(batch, 0)
            if wants_router_loss(model.config)
            else {"input_ids": batch.pad(batch.input_ids)}
        )
        return model(**inputs, **options)
    inputs = flat_inputs(batch)
    if not wants_router_loss(model.config):
        return model(**inputs, **options)
    # The router's loss would read the empty mask, so only the model's body gets it.
    mask = {"attention_mask": inputs.pop("attention_mask")}
    with model.base_model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | mask), with_kwargs=True):
        return model(**inputs, **options)


def _run_encoder_decoder(model: Any, source: Packed, target: Packed, options: dict[str, Any]) -> Any:
    if not is_flat(model):
        inputs, decoding = _padded_with_mask(source, model.config.pad_token_id), _padded_with_mask(target, 0)
        if wants_router_loss(model.config):
            inputs["decoder_attention_mask"] = decoding["attention_mask"]
        return model(**inputs, decoder_input_ids=decoding["input_ids"], **options)

    def restart_positions(positions: Tensor, table: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"position_ids": positions}

    encoder = model.get_encoder()
    with ExitStack() as hooks:
        for stack, rows in ((encoder, source), (model.get_decoder(), target)):
            if hasattr(stack, "embed_positions"):  # the stock forward takes no positions; T5's are relative
                hook = partial(restart_positions, rows.position_ids)
                hooks.enter_context(stack.embed_positions.register_forward_pre_hook(hook, with_kwargs=True))
        encoded = encoder(input_ids=source.input_ids[None], **flat_arguments(source.layout))
        arguments: dict[str, Any] = flat_arguments(target.layout) | {"cross_layout": RowLayout(target, source)}
        flat_decoding = {
            "decoder_input_ids": target.input_ids[None],
            "decoder_attention_mask": arguments["attention_mask"],
        }
        return model(encoder_outputs=encoded, **flat_decoding, **arguments, **options)


def label_logits(model: Any, batch: Packed) -> Tensor:
    """Return a classifier's or a tagger's logits at each of the batch's targets, as `[targets, classes]` in fp32.

    Call it inside the forward of the module that DDP or FSDP wraps.
    """
    return _at_targets(_run_padded(token_model(model), batch).logits.float(), batch)


def _at_targets(output: Tensor, batch: Packed) -> Tensor:
    """Take `[rows, width]` or `[rows, longest row, width]`."""
    places = batch.target_rows if output.ndim == 2 else batch.padded_index()[batch.target_positions]
    return output.flatten(0, -2).index_select(0, places)


def _run_padded(model: Any, batch: Packed) -> Any:
    """Return the model's own output for padded rows, even if its layers run flat."""
    inputs: dict[str, Any] = _padded_with_mask(batch, model.config.pad_token_id)
    if getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    with ExitStack() as stack:
        if is_flat(model):
            del inputs["attention_mask"]
            stack.enter_context(_body_on_flat_rows(model, batch))
        else:
            stack.enter_context(_own_rope(model, batch))
        return model(**inputs)


def _padded_with_mask(batch: Packed, pad_id: int | None) -> dict[str, Tensor]:
    inputs = {"input_ids": batch.pad(batch.input_ids, pad_id or 0)}
    if batch.token_type_ids is not None:
        inputs["token_type_ids"] = batch.pad(batch.token_type_ids)
    return inputs | {"attention_mask": batch.pad(torch.ones_like(batch.input_ids))}


@contextmanager
def _body_on_flat_rows(model: Any, batch: Packed) -> Iterator[None]:
    """Only the costly middle of the model gets the flat sequence. Its pooling and its head expect padded rows."""
    layers, tree = LAYER_STACKS.get(model.config.model_type), tree_for(model, batch)

    def flatten(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if layers is None:
            return (), kwargs | flat_inputs(tree.tokens if tree else batch)
        hidden = (args[0] if args else kwargs["hidden_states"]).flatten(0, 1).index_select(0, batch.padded_index())
        return (), kwargs | {"hidden_states": hidden[None], **flat_arguments(batch.layout)}

    def pad_again(module: nn.Module, args: Any, output: Any) -> None:
        hidden = output.last_hidden_state[0]
        output.last_hidden_state = batch.pad(hidden.index_select(0, tree.places) if tree else hidden)

    body = getattr(model.base_model, layers) if layers else model.base_model
    rope = _own_rope(model, tree.tokens if tree else batch)
    with body.register_forward_pre_hook(flatten, with_kwargs=True), body.register_forward_hook(pad_again), rope:
        yield
