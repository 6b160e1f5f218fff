"""How far two models' next-token distributions lie apart."""

import math

import torch

from credmech.engine import Engine, Job, NoiseFloor, Work
from credmech.engine.jobs import OtherModel
from credmech.engine.relatives import Relatives
from credmech.engine.relatives.divergence import ModelDivergence
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import KL
from credmech.scoring import Scores


def kl_between(
    model: Model,
    other: Model,
    prompts: Prompts,
    at: At = "last",
    *,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Scores:
    """KL(model ‖ other) of the token that follows `at`, in nats: the mean over its positions.

    `scores["kl"]` is `[prompt]`. The models need one vocabulary, and may differ in size. `groups`
    names the label that the interval is taken over.
    """
    relatives, readout = Relatives(model, other), KL(at)
    prompt_list, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    relatives.require_same_inputs(prompt_list)
    floor = NoiseFloor(readout)
    divergence = ModelDivergence(relatives, readout, floor, reuse)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[float]:
        return divergence.measure(prompt, prompt)

    second = OtherModel(other, relatives.share_images, divergence.held_bytes)
    work = Work(model, job, prompt_list, reuse, batch_size, other=second)
    values = torch.tensor([work.run(floor)])
    return Scores(["kl"], values, torch.full_like(values, math.nan), labels, groups, floor.value)
