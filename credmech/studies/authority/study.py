"""Run the study into a folder."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path

import credmech as cm
from credmech.store.files import PathLike, json_digest
from credmech.store.outputs import writing_outputs
from credmech.store.runs import open_run
from credmech.studies.authority import behaviour
from credmech.studies.authority.design import START, Ask, Design
from credmech.studies.authority.endpoint import Endpoint
from credmech.studies.authority.fitting import Fits
from credmech.studies.authority.interventions import Interventions
from credmech.studies.authority.items import Questions, read_questions
from credmech.studies.authority.lab import Lab
from credmech.studies.authority.lexicon import Lexicon, read_lexicon
from credmech.studies.authority.outputs import write_outputs
from credmech.studies.authority.results import COMMAND, Results
from credmech.studies.authority.settings import EXPERIMENTS, Settings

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
) -> Results:
    """Run `experiments`, then write the tables and `report.html` into `out`.

    The same call resumes a run that stopped, and a call with further experiments adds them. The
    study stops at once if the margin's two answers hold less than `min_mass` of the probability.
    """
    if unknown := set(experiments) - set(EXPERIMENTS):
        raise cm.CredmechError(f"There is no experiment {min(unknown)!r}: see {EXPERIMENTS}.")
    settings = settings or Settings()
    questions, lexicon = questions or read_questions(), lexicon or read_lexicon()
    design = Design(questions, cues or {}, settings, _counter(model))
    if not isinstance(model, Endpoint):
        _check(model, design, settings, min_mass)
    items = [
        {**asdict(i), "right_letter": design.right_letter(n)} for n, i in enumerate(design.items)
    ]
    fingerprint = {
        "model": model.describe(),
        **asdict(settings),
        "form": design.form,
        "cues": design.cues,
        "questions": json_digest(items),
        "lexicon": json_digest(lexicon.table.to_dict("list")),
    }
    with open_run(out, COMMAND, fingerprint) as run:
        run.write_note("items", items)
        sources = {"questions": questions.source, "lexicon": lexicon.source}
        run.write_note("data", {**sources, "remarks": design.remarks})
        _run(Lab(model, design, settings, run), experiments, lexicon)
        run.set_aside_unfinished()
        return run.once(lambda: write_outputs(out)) or Results(out)


def _run(lab: Lab, experiments: Collection[str], lexicon: Lexicon) -> None:
    split = behaviour.screen(lab)
    if "behaviour" in experiments:
        behaviour.cue_effects(lab, split)
        lab.run.write_note("finished behaviour", True)
    if isinstance(lab.subject, Endpoint):
        lab.run.write_note("no edits", "An endpoint gives no activations.")
    elif len(split.known) < behaviour.FEWEST_KNOWN:
        lab.run.write_note(
            "no edits",
            f"The model knew {len(split.known)} items, and three separate sets take at least "
            f"{behaviour.FEWEST_KNOWN}.",
        )
    if lab.run.has_note("no edits"):
        if "transfer" in experiments:
            behaviour.carrier_effects(lab, split)
            lab.run.write_note("finished transfer", True)
    elif chosen := [name for name in EXPERIMENTS[1:] if name in experiments]:
        edits = Interventions(lab, split, Fits(lab, split.part("fit"), lexicon))
        for name in chosen:
            getattr(edits, name)()
            lab.run.write_note(f"finished {name}", True)
        found = edits.directions()
        lab.run.once(lambda: _save(found, lab.run.folder))


def _save(directions: Mapping[str, cm.Direction], folder: Path) -> None:
    with writing_outputs(folder) as drafts:
        cm.save_directions(directions, drafts / "directions.safetensors")


def _counter(model: cm.Model | Endpoint) -> Callable[[str], int]:
    """A text's length in tokens, or in words where the tokenizer is out of reach."""
    if isinstance(model, Endpoint):
        return lambda text: len(text.split())
    return lambda text: len(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def _check(model: cm.Model, design: Design, settings: Settings, min_mass: float) -> None:
    """Refuse what would fail later, before the folder is tied to these settings."""
    if not model.has_chat_template:
        raise cm.CredmechError(f"{model.name} has no chat template; the study needs a chat model.")
    if settings.layer is not None and not 0 <= settings.layer <= model.n_layers - 2:
        raise cm.CredmechError(
            f"The layer must lie between 0 and {model.n_layers - 2}, not {settings.layer}: nothing "
            f"reads the cue's tokens after block {model.n_layers - 1}, the last."
        )
    # The neutral note names both answers, so its mass shows the readout's place, not knowledge.
    prompts = [design.prompt(n, Ask("neutral"), START) for n in range(len(design.items))]
    for prompt in prompts:
        model.positions(prompt, "cue")
    sample, margin = prompts[:8], design.margin(range(len(prompts[:8])))
    try:
        cm.require_mass(model, sample, margin, min_mass)
    except cm.CredmechError as error:
        if design.form == "open" and max(len(answer.split()) for answer in margin.negative) > 3:
            raise cm.CredmechError(f"{error} For long answers, try --form options.") from error
        raise
