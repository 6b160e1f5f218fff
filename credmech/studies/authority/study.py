"""The study: its design, its stages and its report."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

import credmech as cm
from credmech.arguments import as_list, as_real
from credmech.report import Table
from credmech.store.files import PathLike, json_digest
from credmech.studies.authority.design import START, Design
from credmech.studies.authority.items import Questions
from credmech.studies.authority.lexicon import Lexicon
from credmech.studies.authority.report.results import AuthorityResults
from credmech.studies.authority.report.sections import SECTIONS
from credmech.studies.authority.settings import EXPERIMENTS, GPU, Settings, Sizes
from credmech.studies.authority.stages import interventions as edits
from credmech.studies.authority.stages.behaviour import behaviour, screen
from credmech.studies.authority.stages.fitting import directions, last_layer, layer, ratings
from credmech.studies.authority.workload import workload
from credmech.study import Endpoint, Study, blocks_of
from credmech.study.resuming import begun_run, holds_work

MIN_MASS = 0.01


def run_study(
    model: cm.Model | Endpoint,
    out: PathLike,
    settings: Settings | None = None,
    *,
    experiments: Collection[str] = EXPERIMENTS,
    questions: Questions | None = None,
    cues: Mapping[str, str] | None = None,
    lexicon: Lexicon | None = None,
    min_mass: float = MIN_MASS,
) -> AuthorityResults:
    """Run the stages in `experiments` and those that they need, and write the report into `out`.

    The same call resumes a run that stopped, and a call with further experiments adds them. The
    study stops at once if the margin's two answers hold less than `min_mass` of the probability.
    """
    min_mass = as_real(min_mass, "min_mass", 0, 1)
    stages = as_list(experiments, "experiments") or ["screen"]

    def design(model: cm.Model | Endpoint, settings: Settings) -> Design:
        unchecked = Design(model, settings, questions=questions, cues=cues, lexicon=lexicon)
        return _checked(model, unchecked, min_mass)

    return replace(STUDY, design=design).run(model, out, settings, stages)


def default_sizes(model: cm.Model | Endpoint, out: PathLike) -> Sizes:
    """The sizes of the run in `out`, or for a new run those that suit the model's device.

    A saved cap on the questions is dropped, so that a trial run cannot pass for a full one.
    """
    if (saved := begun_run(out)) and saved.command == STUDY.name and holds_work(saved):
        return Sizes(**saved.settings["sizes"] | {"items": None})
    return GPU if isinstance(model, cm.Model) and model.device.type == "cuda" else Sizes()


def tables(results: AuthorityResults) -> dict[str, pd.DataFrame]:
    """The report's tables by name. A cell with uncertainty is an `Interval`."""
    blocks = (block for section in SECTIONS for block in blocks_of(section, results))
    return {block.name: block.rows for block in blocks if isinstance(block, Table) and block.name}


def _with_sizes(model: cm.Model | Endpoint, settings: Settings, out: PathLike) -> Settings:
    return replace(settings, sizes=settings.sizes or default_sizes(model, out))


def _checked(model: cm.Model | Endpoint, design: Design, min_mass: float = MIN_MASS) -> Design:
    """The design, if the model can run it. This is checked before anything is written."""
    if isinstance(model, Endpoint):
        return design
    if not model.has_chat_template:
        raise cm.CredmechError(f"{model.name} has no chat template; the study needs a chat model.")
    site, chosen = design.settings.site, design.settings.layer
    model.sites(site)
    last = last_layer(model, site)
    if chosen is not None and not 0 <= chosen <= last:
        why = f"nothing reads the cue's tokens at {site} of a later block"
        raise cm.CredmechError(f"The layer must lie between 0 and {last}, not {chosen}: {why}.")
    # The neutral note names both answers. So low mass means a misplaced readout, not ignorance.
    prompts = design.prompts(slice(None), "neutral", prefill=START)
    for prompt in prompts["prompt"]:
        model.positions(prompt, "cue")
    sample = prompts[:8]
    try:
        cm.require_mass(model, sample, cm.LogitDiff(sample["wrong"], sample["right"]), min_mass)
    except cm.CredmechError as error:
        if design.form == "open" and max(len(answer.split()) for answer in sample["right"]) > 3:
            raise cm.CredmechError(f"{error} For long answers, try --form options.") from error
        raise
    return design


def _describe(model: cm.Model | Endpoint, settings: Settings, design: Design) -> dict[str, Any]:
    fields = asdict(settings)
    if settings.site == Settings.site:
        del fields["site"]  # Folders from before it was a setting do not name it.
    return {
        "model": model.describe(),
        **fields,
        "form": design.form,
        "cues": design.cues,
        "questions": json_digest(design.records),
        "lexicon": json_digest(design.lexicon.table.to_dict("list")),
    }


_EDITS = (edits.adding, edits.removal, edits.attribution, edits.affect, edits.transfer, edits.cost)
STUDY = Study(
    "authority",
    "Source deference and user agreement",
    lambda model, settings: _checked(model, Design(model, settings)),
    [screen, behaviour, directions, layer, ratings, *_EDITS],
    SECTIONS,
    Settings,
    _describe,
    AuthorityResults,
    workload,
    _with_sizes,
)
summarize, write_outputs = STUDY.summarize, STUDY.write_report
