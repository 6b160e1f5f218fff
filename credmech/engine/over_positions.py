"""How the readouts that are means over a prompt's own positions are read: `Loss` and `KL`."""

import torch

from credmech.engine.run.divergence import Divergence
from credmech.errors import CredmechError
from credmech.model.admission import require_token_loss
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import require_reply_if_named
from credmech.readouts import KL, Loss
from credmech.readouts.readings import MeanReading, Reading
from credmech.readouts.reductions import LogProbs


def loss_reading(model: Model, loss: Loss, prompt: Encoded) -> Reading:
    """Each token is predicted at the position before it."""
    require_reply_if_named(loss.at, prompt)
    unpredicted = {0, *prompt.spans.get("image", ())}
    positions = [p for p in prompt.positions(loss.at) if p not in unpredicted]
    if not positions:
        raise CredmechError(f"{loss} names no token of {prompt.label} that the model predicts.")
    if positions[0] < prompt.n_given:
        require_token_loss(model.anatomy)
    targets = torch.tensor([[prompt.ids[position]] for position in positions])
    return MeanReading.over([position - 1 for position in positions], LogProbs(targets), sign=-1)


def kl_reading(kl: KL, prompt: Encoded, reference: Encoded) -> Reading:
    """The KL from the unedited `reference`, whose positions are paired with the prompt's."""
    if kl.at == "last":
        return Reading.at_start(Divergence(reference))
    require_reply_if_named(kl.at, prompt)
    positions, in_reference = prompt.positions(kl.at), reference.positions(kl.at)
    if len(positions) != len(in_reference):
        raise CredmechError(
            f"{kl} names {len(positions)} tokens of {prompt.label}, and {len(in_reference)} of "
            f"{reference.label}, from which it is measured."
        )
    return MeanReading.over(positions, Divergence(reference, tuple(in_reference)))
