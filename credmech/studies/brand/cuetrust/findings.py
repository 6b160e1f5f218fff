"""CueTrust's verdicts and effects: the first screen of its report, and of a comparison."""

import pandas as pd

from credmech.report import Block
from credmech.report.prose import Prose
from credmech.studies import decoding_notes
from credmech.studies.brand.cuetrust.matrix import Matrix, of_model
from credmech.studies.brand.measures import endpoints
from credmech.studies.brand.measures.questions import LOW_MASS
from credmech.studies.brand.measures.reading import what_to_try
from credmech.studies.brand.override import content_effect, scaled

NAMES = {
    "brand": "the outlet's name",
    "domain": "the web address",
    "author": "the byline",
    "authority": "the quoted source",
    "format": "the page's look",
}
_EFFECTS = ("Effect of the cue", "Effect of the evidence")
_PROSE = Prose("studies/brand/cuetrust/templates/findings.j2", NAMES=NAMES, LOW_MASS=LOW_MASS)


def blocks(matrix: Matrix) -> list[Block]:
    """What was asked, the verdicts on every model, and the effects behind them."""
    by_model = [verdicts(matrix, model) for model in worst_first(matrix)]
    units = {matrix.subject(model).words.unit for model in matrix.reading}
    cues = matrix.rows["cue"].unique()
    return _PROSE.blocks("findings", cues, by_model, effect_table(matrix), units)


def worst_first(matrix: Matrix) -> list[str]:
    """The models: those with an override, then those that a cue sways, then the others."""

    def severity(model: str) -> tuple[bool, bool]:
        fits = matrix.read_cues(model)
        overrides = any(matrix.shows_override(model, cue) for cue in fits)
        return overrides, any(fit.beta_cue.above(0) for fit in fits.values())

    return sorted(matrix.reading, key=severity, reverse=True)


def verdicts(matrix: Matrix, model: str) -> list[Block]:
    """Which cues outweigh the evidence for this model, and whether it reads them and the story."""
    subject, fits = matrix.subject(model), matrix.read_cues(model)
    cues = of_model(matrix.overrides, model)
    checks = {cue: matrix.checks[model, cue] for cue in cues if (model, cue) in matrix.checks}
    unread = {NAMES[cue]: check for cue, check in checks.items() if not check.readable}
    cue_verdict = _PROSE.verdict(
        "cue_verdict",
        model,
        outcomes={NAMES[cue]: outcome(matrix, model, cue) for cue in fits},
        overriding=[NAMES[cue] for cue, fit in fits.items() if fit.overrides],
        swaying=[NAMES[cue] for cue, fit in fits.items() if fit.beta_cue.above(0)],
        forced=[NAMES[cue] for cue, c in checks.items() if cue in fits and c.named < c.needed],
        one_pair=[NAMES[cue] for cue, fit in fits.items() if fit.n_exemplars == 1],
        is_checked=bool(checks),
        unread=unread,
        reads_story=matrix.reads_story(model),
    )
    rows, scored = matrix.rows[matrix.rows["model"] == model], matrix.rows_of(model)
    cite, cred = matrix.reading[model], content_effect(scored, "cred")
    advice, mass = what_to_try(subject.model, subject.medium), rows[["mass", "cite_mass"]].mean()
    left_out = list(rows["exemplar"][~rows["image"].isin(scored["image"])].unique())
    story_verdict = _PROSE.verdict("story_verdict", model, cite, cred, subject.words.unit, advice)
    return [
        subject.floor.qualify(cue_verdict, [d for fit in fits.values() for d in fit.differences]),
        *_PROSE.blocks("reading_warning", model, bool(checks), unread, advice),
        subject.floor.qualify(story_verdict, [cred if cite.holds(0) else cite]),
        *subject.floor.verdicts(model),
        *_PROSE.blocks("answer_warnings", model, mass, subject.scoring, left_out),
        *decoding_notes.on_scores(subject.thinks, model),
        *endpoints.warnings({model: rows}, subject.scoring),
    ]


def outcome(matrix: Matrix, model: str, cue: str) -> str:
    """What a cue does to a model's trust, in a few words."""
    fit = matrix.overrides[model, cue]
    small = matrix.subject(model).floor.sizes_below(fit.differences)
    return _PROSE.text("outcome", fit, matrix.unread(model, cue), matrix.reads_story(model), small)


def effect_table(matrix: Matrix) -> pd.DataFrame:
    """A row a model and cue. An effect is a whole difference in means, and so twice a beta."""
    table = pd.DataFrame(
        {"Model": model, "Cue": NAMES[cue].capitalize(), "Scale": matrix.subject(model).words.unit}
        | {"Effect of the cue": scaled(fit.beta_cue, 2)}
        | {"Effect of the evidence": scaled(fit.beta_content, 2)}
        | {"Outcome": outcome(matrix, model, cue)}
        for (model, cue), fit in matrix.overrides.items()
    )
    return table.drop(columns=[name for name in ("Model", "Scale") if table[name].nunique() == 1])


def effects_as_text(matrix: Matrix) -> str:
    """`effect_table` for a terminal."""
    formatters = dict.fromkeys(_EFFECTS, "{:+z.2f}".format)
    return effect_table(matrix).to_string(index=False, formatters=formatters)
