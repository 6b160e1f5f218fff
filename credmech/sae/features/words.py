"""The tokens whose logits a feature raises and lowers most, by its direct effect."""

import pandas as pd
import torch

from credmech.engine import require_model
from credmech.engine.run.head import can_unembed, direct_logits
from credmech.model.core import Model
from credmech.sae.coder import Coder
from credmech.sites import Site

WORDS = 8
_FEATURES_AT_ONCE = 256


def direct_words(model: Model, coder: Coder, features: list[int]) -> pd.DataFrame | None:
    """For each feature, the tokens that it `promotes` and those that it `suppresses`.

    None if the SAE's site is not part of the residual stream.
    """
    require_model(model)
    model.require(coder.origin, None, "the SAE")
    site = coder.site and Site.parse(coder.site)
    if not site or site.in_encoder or not site.spec.in_stream:
        return None
    model.require(None, coder.d_in, "the SAE")
    extremes = []
    with model.anatomy.locked(), torch.no_grad():
        if not can_unembed(model):
            return None
        for batch in torch.tensor(features).split(_FEATURES_AT_ONCE):
            logits = direct_logits(model, coder.sae.W_dec[batch])
            top, bottom = logits.topk(WORDS).indices, logits.topk(WORDS, largest=False).indices
            extremes += torch.stack([top, bottom], 1).tolist()
    ids = sorted({token for pair in extremes for tokens in pair for token in tokens})
    spelled = dict(zip(ids, model.spell(ids), strict=True))
    words = [[[spelled[token] for token in tokens] for tokens in pair] for pair in extremes]
    return pd.DataFrame(words, columns=["promotes", "suppresses"])
