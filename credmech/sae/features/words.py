"""The words whose logits a feature raises and lowers, on the direct way to the model's head."""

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
_LARGE = 100.0
"""A state of this length leaves the final norm's epsilon no part."""


def direct_words(model: Model, coder: Coder, features: list[int]) -> pd.DataFrame | None:
    """A list of tokens that each feature `promotes`, and one that it `suppresses`.

    They are the ends of: logits of its decoder row − logits of 0, each taken for the last block's
    output. None if the SAE's site is not added to the stream that the head reads.
    """
    require_model(model)
    model.require(coder.origin, None, "the SAE")
    site = coder.site and Site.parse(coder.site)
    if not site or site.in_encoder or not site.spec.in_stream:
        return None
    model.require(None, coder.d_in, "the SAE")
    # A head may have more rows than the tokenizer has tokens.
    n_tokens, ends = len(model.tokenizer), []
    with model.anatomy.turn(), torch.no_grad():
        if not can_unembed(model):
            return None
        at_zero = unembed(model, torch.zeros(1, coder.d_in))
        for some in torch.tensor(features).split(_FEATURES_AT_ONCE):
            states = _LARGE * normalize(coder.sae.W_dec[some].float())
            logits = (unembed(model, states) - at_zero)[:, :n_tokens]
            both = [logits.topk(WORDS, largest=largest).indices for largest in (True, False)]
            ends += torch.stack(both, 1).tolist()
    ids = sorted({token for pair in ends for end in pair for token in end})
    spelled = dict(zip(ids, model.spell(ids), strict=True))
    words = [[[spelled[token] for token in end] for end in pair] for pair in ends]
    return pd.DataFrame(words, columns=["promotes", "suppresses"])
