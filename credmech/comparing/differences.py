"""Directions from the difference between two models' activations."""

from credmech.activations.caching import mean_activations
from credmech.activations.streaming import Sites
from credmech.arguments import Indices
from credmech.directions.fit import diff_of_means
from credmech.edits import Direction
from credmech.engine.relatives import Relatives
from credmech.model.core import Model
from credmech.positions import At, as_at
from credmech.prompts import Prompts, as_prompts


def diff_of_models(
    model: Model,
    other: Model,
    prompts: Prompts,
    site: Sites = "resid_post",
    at: At = "last",
    *,
    layers: Indices = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> dict[str, Direction]:
    """The mean activation of `model` minus that of `other`, on the same prompts, at each site.

    Each prompt counts once, with its mean over `at`. The directions' origin is `model`; `rebind`
    moves them to `other`. Below the first layer in which the models differ, their length is 0.
    """
    relatives, prompt_list, at = Relatives(model, other), as_prompts(prompts), as_at(at)
    sites = model.sites(site, layers)
    relatives.require_same_sites(sites)
    relatives.require_same_inputs(prompt_list)
    ours, theirs = (
        mean_activations(source, prompt_list, sites, at, reuse=reuse, batch_size=batch_size)
        for source in (model, other)
    )
    theirs.origin = None  # `diff_of_means` would refuse two models.
    return diff_of_means(ours, theirs)
