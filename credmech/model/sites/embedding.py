"""The sites before the first block: what the decoder is given for each token."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from credmech.model.hooks.torch_hooks import Change, on_call, on_output


def on_embeddings(
    stack: ExitStack, decoder: nn.Module, embedding: nn.Module, change: Change, first: bool
) -> None:
    """Pass the embeddings through `change`, before other such hooks if `first`.

    A vision-language model embeds the tokens itself and puts the images' features in place, so
    what its embedding makes of an image token is never used.
    """
    embeds_itself = [False]

    def given(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        embeds_itself[0] = kwargs.get("inputs_embeds") is None
        if embeds_itself[0]:
            return None
        return args, {**kwargs, "inputs_embeds": change(kwargs["inputs_embeds"])}

    def embedded(value: Tensor) -> Tensor:
        is_due, embeds_itself[0] = embeds_itself[0], False
        return change(value) if is_due else value

    stack.enter_context(decoder.register_forward_pre_hook(given, prepend=first, with_kwargs=True))
    on_output(stack, embedding, embedded, first=first)


def at_image_tokens(stack: ExitStack, core: Any, change: Change) -> Change:
    """Give `change` the image tokens of all lanes as one sequence, if there are any."""
    ids: list[Any] = [None]

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        ids[0] = args[0] if args else kwargs.get("input_ids")

    def changed(value: Tensor) -> Tensor:
        if ids[0] is None or not (is_image := ids[0] == core.config.image_token_id).any():
            return value
        shown = value[is_image.to(value.device)][None]
        new = change(shown)
        return value if new is shown else value.index_put((is_image.to(value.device),), new[0])

    on_call(stack, core.base_model, note)
    return changed
