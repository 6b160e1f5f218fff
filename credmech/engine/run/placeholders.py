"""Let a whole pass read an image's placeholder in a reply as a step of `generate` does.

A step has no pixels, so the token is embedded like any other. A whole pass would count it among the
image's own tokens, and fail.
"""

from contextlib import ExitStack, suppress

import torch

from credmech.engine.layout import Layout, TokenGrid
from credmech.model.core import Model
from credmech.model.hooks.torch_hooks import Stop, on_input


def hide_placeholders(stack: ExitStack, model: Model, layout: Layout) -> TokenGrid:
    """The ids to call the model with. Until `stack` closes, its embedding gets the true ones."""
    placeholder, ids = model.prompt_encoder.image_id, layout.ids
    in_replies = [
        (number, [position])
        for number, segment in enumerate(layout.segments)
        for position in range(segment.prompt.n_given, len(segment.ids))
        if segment.ids[position] == placeholder
    ]
    if placeholder is None or not in_replies:
        return ids
    where = layout.select(in_replies)
    places, embedded = where.places(ids.device), _id_to_embed(model, placeholder)

    def restore(input_ids: TokenGrid) -> TokenGrid:
        if input_ids.shape != ids.shape:
            return input_ids
        return input_ids.index_put(places, input_ids.new_tensor(embedded))

    on_input(stack, model.hf.get_input_embeddings(), restore)
    # Gemma 4 has further embeddings by id, and gives all of them its pad token.
    return ids.index_put(
        places, torch.tensor(model.filler_id if embedded == placeholder else embedded)
    )


def _id_to_embed(model: Model, placeholder: int) -> int:
    """Some models have no embedding for their placeholder, and look another token up."""
    anatomy, embedded = model.anatomy, []

    def see(ids: TokenGrid) -> TokenGrid:
        embedded.append(int(ids))
        raise Stop

    with anatomy.without_user_hooks(), ExitStack() as stack, suppress(Stop):
        on_input(stack, model.hf.get_input_embeddings(), see)
        anatomy.forward({"input_ids": torch.tensor([[placeholder]], device=anatomy.device)})
    return embedded[0]
