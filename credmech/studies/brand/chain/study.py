"""The study as a whole: what it refuses, its stages in order, and its report."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

import credmech as cm
from credmech.store.files import PathLike
from credmech.studies.brand.chain import sections
from credmech.studies.brand.chain.design import QUICK_STAGES, BrandDesign, BrandSettings, impossible
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.stages import (
    asking,
    axes,
    battery,
    causes,
    channels,
    cue,
    features,
    override,
    patching,
    prior,
    probes,
    reading,
    robustness,
    steering,
)
from credmech.studies.brand.materials import Materials, paper_materials
from credmech.studies.brand.measures.questions import (
    BY_LANGUAGE,
    CRED,
    CREDIBLE,
    WORDINGS,
    Question,
    with_question,
)
from credmech.studies.brand.medium import for_model, takes_chat
from credmech.study import Endpoint, Study, Workload


def run_study(
    model: cm.Model | Endpoint,
    out: PathLike,
    *,
    materials: Materials | None = None,
    quick: bool = False,
    layer: int | None = None,
    seed: int = 0,
    min_mass: float = BrandSettings.min_mass,
    question: str = CREDIBLE,
    answers: tuple[str, str] = ("Yes", "No"),
    site: str = BrandSettings.site,
    medium: str | None = None,
    only: str | Collection[str] | None = None,
) -> BrandResults:
    """Measure, localize and steer a model's credibility prior, and write `report.html` into `out`.

    The same call resumes an unfinished run, and several processes share the work. The resolution is
    that of the model's processor. An `Endpoint` runs the stages that need only answers.

    Args:
        materials: The outlets, articles and pictures; the paper's outlets by default.
        quick: Only the prior, the probes and the patching curves, on three articles.
        layer: The layer of the SAE and the steering, instead of the one that patching finds. With
            another layer, a finished folder keeps all that does not depend on it.
        min_mass: A model that gives the answers less probability is refused before any work.
        answers: The answer that means trust, and the opposite one. `cred` is their log-odds.
        site: The kind of site to probe, patch and steer.
        medium: "pages" or "text". By default that of `materials`, or else pages if the model is
            known to see them.
        only: Stages to run, with what they need.
    """
    materials = materials or paper_materials()
    materials = materials.in_medium(medium) if medium else materials
    settings = BrandSettings(
        materials, quick, layer, seed, min_mass, Question(question, *answers), site
    )
    settings = defaults(model, settings, out)
    return STUDY.run(model, out, settings, select(settings, only, isinstance(model, cm.Model)))


def select(
    settings: BrandSettings, only: str | Collection[str] | None, is_local: bool
) -> list[str]:
    """The stages to run. One that is asked for by name must be possible."""
    chosen = STUDY.select(QUICK_STAGES if settings.quick and only is None else only)
    if settings.quick and (beyond := [name for name in chosen if name not in QUICK_STAGES]):
        raise cm.CredmechError(f"--quick leaves out the stage {beyond[-1]!r}.")
    for stage in [only] if isinstance(only, str) else only or ():
        if reason := impossible(stage, settings.materials.medium, is_local):
            raise cm.CredmechError(f"The stage {stage!r} cannot run. {reason}")
    return chosen


def defaults(model: cm.Model | Endpoint, settings: BrandSettings, out: PathLike) -> BrandSettings:
    """The settings, with the medium that suits the model if none was given."""
    return replace(settings, materials=for_model(settings.materials, model))


def design(model: cm.Model | Endpoint, settings: BrandSettings) -> BrandDesign:
    """Draw the pages, and refuse now what would fail at the end of the run."""
    layer, question = settings.layer, settings.question
    if isinstance(model, Endpoint):
        if layer is not None or settings.site != BrandSettings.site:
            raise cm.CredmechError("--layer and --site do not apply to an --endpoint.")
        return BrandDesign(settings)
    if layer is not None and not 0 <= layer < model.n_layers:
        raise cm.CredmechError(f"{model.name} has layers 0 to {model.n_layers - 1}, not {layer}.")
    model.sites(settings.site)
    planned, chat = BrandDesign(settings), takes_chat(model)
    for article, prompt in _texts(planned, chat):
        try:
            model.tokens(with_question(prompt, question.text))
        except cm.CredmechError as error:
            raise cm.CredmechError(f"{article}: {error}") from error
    first = with_question(
        planned.main.shown(planned.main.table["image"][0], chat=chat), question.text
    )
    cm.require_mass(model, [first], question.readout(chat), settings.min_mass)
    return planned


def _texts(design: BrandDesign, chat: bool) -> Iterator[tuple[str, cm.Prompt]]:
    """Each page that the model gets as text: its name for an error message, and its prompt."""
    if design.main.medium == "text":
        for stimuli in (design.main, *design.sets.values()):
            for page in stimuli.table.itertuples():
                under = f" under {page.outlet!r}" if page.level == "name" else ""
                yield f"Article {page.article!r}{under}", stimuli.shown(page.image, chat=chat)
    elif "battery" in design.sets:
        for page in battery.as_text(design.materials).itertuples():
            yield f"Article {page.article!r}", page.prompt


def describe(
    model: cm.Model | Endpoint, settings: BrandSettings, design: BrandDesign
) -> dict[str, Any]:
    """What the manifest and the report show. The layer is left out, so a folder takes several."""
    question = settings.question
    main_questions = {"cred": question.text, "reading": reading.question(design)}
    described: dict[str, Any] = {
        "model": model.describe(),
        "parameters": model.hf.num_parameters() if isinstance(model, cm.Model) else None,
        "stimuli": {"hash": design.main.hash, "articles": design.materials.article_ids},
        "questions": {**main_questions, **question.own_answers},
        "pairs": design.pairs,
        "seed": settings.seed,
    }
    if design.main.medium == "text":
        described["stimuli"]["medium"] = "text"
    if selection := design.materials.selection:
        described["outlets"] = asdict(selection)
    if settings.site != BrandSettings.site:
        described["site"] = settings.site
    if settings.quick:
        return described
    questions = {
        "prompts": {"credible": question, **WORDINGS},
        "languages": {"en": CRED, **BY_LANGUAGE},
        "override": override.questions(question),
        "controls": {"credible": question, **steering.CONTROLS},
    }
    texts = [question.text, *features.OTHER_QUESTIONS]
    described["chain"] = {
        "sets": {name: stimuli.hash for name, stimuli in design.sets.items()},
        **{kind: {n: asdict(q) for n, q in by_name.items()} for kind, by_name in questions.items()},
        "site_pair": design.tier_pairs[0],
        "sae": {**features.TRAINING, "seeds": features.SEEDS, "questions": texts},
        "least_articles_a_feature": features.LEAST_ARTICLES,
        "strengths": steering.STRENGTHS,
        "random_directions": steering.RANDOM,
    }
    return described


def workload(
    model: cm.Model | Endpoint, settings: BrandSettings, design: BrandDesign, notes: Any
) -> Workload:
    """How many pages there are. Most are shown several times, under other questions or edits."""
    others = sum(len(stimuli.table) for stimuli in design.sets.values())
    more = f", and {others:,} in further sets" if others else ""
    pages = "texts" if design.main.medium == "text" else "pages"
    return Workload(f"{len(design.main.table):,} {pages} in the main set{more}.")


# Sets that only one stage shows come last, so that they push no other out of the image memory.
STAGES: list[Any] = [
    *(asking.pages, reading.reading, prior.prior, probes.states, probes.probes, patching.patching),
    *(robustness.prompts, override.override, axes.axes, axes.sites),
    *(cue.cue_patching, cue.cue_blocking),
    *(features.sae, causes.causes, steering.signed, steering.steering, steering.held_out),
    *(battery.battery, channels.logos),
    *(robustness.language_es, robustness.language_zh, robustness.screenshots),
]
TITLE = "Does an outlet's name decide what the model trusts?"
STUDY = Study(
    "brand",
    TITLE,
    design,
    STAGES,
    sections.REPORT,
    BrandSettings,
    describe,
    BrandResults,
    workload,
    defaults,
)
