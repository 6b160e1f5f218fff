"""The tokens whose logits a feature raises and lowers most, by its direct effect."""

import pandas as pd
import torch
from torch.nn.functional import normalize

from credmech.engine import require_model
from credmech.engine.run.head import can_unembed, unembed
from credmech.model.core import Model
from credmech.sae.coder import Coder
from credmech.sites import Site

WORDS = 8
_FEATURES_AT_ONCE = 256
_STATE_NORM = 100.0  # Large enough to make the final norm's epsilon negligible.


def direct_words(model: Model, coder: Coder, features: list[int]) -> pd.DataFrame | None:
    """For each feature, the tokens that it `promotes` and those that it `suppresses`.

    These have the highest and lowest unembed(decoder row) − unembed(0), final norm included.
    None if the SAE's site is not part of the residual stream.
    """
    require_model(model)
    model.require(coder.origin, None, "the SAE")
    site = coder.site and Site.parse(coder.site)
    if not site or site.in_encoder or not site.spec.in_stream:
        return None
    model.require(None, coder.d_in, "the SAE")
    # A head may have more rows than the tokenizer has tokens.
    n_tokens, extremes = len(model.tokenizer), []
    with model.anatomy.locked(), torch.no_grad():
        if not can_unembed(model):
            return None
        at_zero = unembed(model, torch.zeros(1, coder.d_in))
        for batch in torch.tensor(features).split(_FEATURES_AT_ONCE):
            states = _STATE_NORM * normalize(coder.sae.W_dec[batch].float())
            logits = (unembed(model, states) - at_zero)[:, :n_tokens]
            top, bottom = logits.topk(WORDS).indices, logits.topk(WORDS, largest=False).indices
            extremes += torch.stack([top, bottom], 1).tolist()
    ids = sorted({token for pair in extremes for tokens in pair for token in tokens})
    spelled = dict(zip(ids, model.spell(ids), strict=True))
    words = [[[spelled[token] for token in tokens] for tokens in pair] for pair in extremes]
    return pd.DataFrame(words, columns=["promotes", "suppresses"])
