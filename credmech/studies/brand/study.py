"""The main job: from a model to a run folder with its report."""

from __future__ import annotations

from contextlib import ExitStack

import credmech as cm
from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.runs import open_run
from credmech.studies.brand.blocks import Bench, blocks_of, measure_block, named_states
from credmech.studies.brand.chain.battery import require_texts
from credmech.studies.brand.chain.plan import Plan
from credmech.studies.brand.chain.running import IMAGE_BYTES, Chain
from credmech.studies.brand.materials import Materials, paper_materials
from credmech.studies.brand.patching import study_pairs
from credmech.studies.brand.probing import probe_choice_rows, probe_rows
from credmech.studies.brand.questions import CRED, CREDIBLE, WHICH_OUTLET
from credmech.studies.brand.reading import REPLY_TOKENS
from credmech.studies.brand.report import rebuild_report
from credmech.studies.brand.results import COMMAND, OUTCOME, Results, read_results
from credmech.studies.brand.stimuli import QUICK_ARTICLES, main_set

MIN_MASS = 0.01


def run_study(
    model: cm.Model,
    out: PathLike,
    *,
    materials: Materials | None = None,
    quick: bool = False,
    layer: int | None = None,
    seed: int = 0,
    min_mass: float = MIN_MASS,
) -> Results:
    """Measure, localize and steer a model's credibility prior, and write `report.html` into `out`.

    The same call goes on with an unfinished run, and several processes share it. The resolution is
    that of the model's processor.

    Args:
        materials: The outlets, articles and pictures; the paper's outlets by default.
        quick: Only the prior, the probes and the patching curves, on three articles.
        layer: The layer of the SAE and the steering, instead of the one that patching finds. With
            another layer, a finished folder keeps all that does not depend on it.
        min_mass: A model that puts less on Yes and No is refused before anything is written.
    """
    materials = materials or paper_materials()
    check_request(materials, quick=quick, layer=layer, seed=seed)
    _check_model(model, layer)
    if quick:
        materials = materials.first(QUICK_ARTICLES)
    else:
        require_texts(model, materials)
    stimuli, plan = main_set(materials), None if quick else Plan.of(materials)
    pairs, blocks = study_pairs(materials), blocks_of(stimuli.table)
    settings = {
        "model": model.describe(),
        "parameters": model.hf.num_parameters(),
        "stimuli": {"hash": stimuli.hash, "articles": list(materials.article_ids)},
        "questions": {"cred": CREDIBLE, "reading": WHICH_OUTLET, "reply_tokens": REPLY_TOKENS},
        "pairs": pairs,
        "seed": seed,
        **({"chain": plan.settings} if plan else {}),
    }
    with ExitStack() as images:
        images.enter_context(model.remember(IMAGE_BYTES))
        first = stimuli.picture(stimuli.table["image"][0])
        cm.require_mass(model, [cm.Prompt(CREDIBLE, first)], CRED, min_mass)
        with open_run(out, COMMAND, settings) as run:
            bench, outcome = Bench(run, model), {}
            run.once(lambda: stimuli.write(run.folder))
            if plan is None:
                bench.share(blocks, lambda block: measure_block(bench, block, pairs), "articles")
            else:
                run.once(lambda: plan.write(run.folder))
                chain = Chain(bench, plan, blocks, pairs, seed)
                chosen = chain.choose(layer)
                images.close()
                chain.measure(*chosen)
                outcome = chain.outcome(*chosen)
            rows, states = named_states(run, blocks)
            fitted = states, rows
            run.rows("probes", [seed], lambda _: probe_rows(*fitted, seed), depends_on=fitted)
            run.rows(
                "probe_choice",
                [seed],
                lambda _: probe_choice_rows(*fitted, seed),
                depends_on=fitted,
            )
            if outcome:
                run.write_note(OUTCOME, outcome)
            return run.once(lambda: rebuild_report(run.folder)) or read_results(run.folder)


def check_request(materials: Materials, *, quick: bool, layer: int | None, seed: int) -> None:
    """Refuse what `run_study` cannot do with any model. Call it before loading one."""
    if seed < 0:
        raise CredmechError(f"The seed must be 0 or more, not {seed}.")
    if quick and layer is not None:
        raise CredmechError("--layer is for the SAE and the steering, which --quick leaves out.")
    if (count := len(materials.article_ids)) < QUICK_ARTICLES:
        raise CredmechError(f"The probes need at least {QUICK_ARTICLES} articles, not {count}.")


def _check_model(model: cm.Model, layer: int | None) -> None:
    if not model.sees_images:
        raise CredmechError(
            f"{model.name} is a text-only model, and the brand study shows it pictures of pages. "
            "Choose a vision-language model."
        )
    if layer is not None and not 0 <= layer < model.n_layers:
        raise CredmechError(f"{model.name} has layers 0 to {model.n_layers - 1}, not {layer}.")
