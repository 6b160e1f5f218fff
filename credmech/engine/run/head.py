"""The head alone: logits for stored outputs of the last block, with no block run.

Each state goes through the model's `forward` as a sequence of one token whose blocks are skipped.
So the final norm, the head and any soft cap or scale are the model's own code.
"""

from contextlib import ExitStack
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from credmech.model.core import Model
from credmech.model.devices import is_out_of_memory
from credmech.model.head import read_in_fp32
from credmech.model.hooks.torch_hooks import Change, on_input
from credmech.model.sites.skipping import Skipping
from credmech.readouts.reductions import Logits
from credmech.sites import Site
from credmech.transfers import upload

States = Float[Tensor, "read d_model"]

_TOKENS = 4
_STATE_NORM = 100.0  # Large enough to make the final norm's epsilon negligible.
_IS_EXACT: WeakKeyDictionary[Skipping, bool] = WeakKeyDictionary()
"""A `Skipping` lasts for as long as its model's modules stay the same."""


def unembed(
    model: Model, states: States, at_head: Change | None = None, columns: Tensor | None = None
) -> Logits:
    """The fp32 logits of some states, on the head's device.

    `at_head` may change the head's input, after the final norm, and take gradients for it.
    `columns` are the logits that are needed, if not all.
    """
    anatomy = model.anatomy
    skipping = anatomy.skipping
    with anatomy.without_user_hooks(), ExitStack() as stack:
        states = upload(states, skipping.last_output.device)
        skipping.start_at(
            stack, model.n_layers, states.to(skipping.last_output, copy=True)[:, None]
        )
        read_in_fp32(stack, anatomy.head, columns)
        if at_head is not None:
            stack.enter_context(torch.enable_grad())
            on_input(stack, anatomy.head, at_head)
        tokens = torch.full([len(states), 1], model.filler_id, device=anatomy.device)
        return anatomy.forward({"input_ids": tokens})[0][:, 0].float()


def direct_logits(model: Model, vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n token"]:
    """unembed(vector) − unembed(0), final norm included. Call it while the model is locked."""
    states = torch.cat([_STATE_NORM * normalize(vectors.float()), torch.zeros_like(vectors[:1])])
    # A head may have more rows than the tokenizer has tokens.
    logits = unembed(model, states)[:, : len(model.tokenizer)]
    return logits[:-1] - logits[-1]


def can_unembed(model: Model) -> bool:
    """Whether `unembed` gives the logits of a whole pass, which a few tokens are run to see."""
    if model.anatomy.is_bridge:
        return False
    skipping = model.anatomy.skipping
    if skipping not in _IS_EXACT:
        _IS_EXACT[skipping] = _is_exact(model)
    return _IS_EXACT[skipping]


def _is_exact(model: Model) -> bool:
    anatomy, streams = model.anatomy, []

    def keep(stream: Tensor) -> Tensor:
        streams.append(stream[0].clone())
        return stream

    with anatomy.without_user_hooks(), ExitStack() as stack:
        anatomy.on_tokens(stack, Site("resid_post", model.n_layers - 1), keep, [1])
        read_in_fp32(stack, anatomy.head)
        tokens = torch.arange(model.filler_id, model.filler_id + _TOKENS, device=anatomy.device)
        whole = anatomy.forward({"input_ids": tokens[None] % anatomy.config.vocab_size})[0][0]
    try:
        alone = unembed(model, streams[0])
    except Exception as error:  # The model needed more than the stream.
        if is_out_of_memory(error):
            raise
        return False
    rounding = max(1e-4, 4 * anatomy.precision.eps) * float(whole.nan_to_num(0, 0, 0).abs().max())
    return alone.shape == whole.shape and torch.allclose(alone, whole.float(), 0, rounding)
