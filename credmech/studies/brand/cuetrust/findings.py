"""What CueTrust found, in plain words: the first screen of its report, and of a comparison."""

import pandas as pd

from credmech import stats
from credmech.report import Block, Paragraph, Table, Verdict
from credmech.studies import decoding_notes
from credmech.studies.brand.chain.sections.common import listed
from credmech.studies.brand.cuetrust.matrix import Matrix
from credmech.studies.brand.measures import endpoints
from credmech.studies.brand.measures.questions import LOW_MASS
from credmech.studies.brand.measures.reading import what_to_try
from credmech.studies.brand.override import Override, content_effect

NAMES = {
    "brand": "the outlet's name",
    "domain": "the web address",
    "author": "the byline",
    "authority": "the quoted source",
    "format": "the page's look",
}
_EFFECTS = ("Effect of the cue", "Effect of the evidence")
_CONTRASTS = {
    "brand": "high-rated or low-rated",
    "domain": "such as nytimes.com or infowars.com",
    "author": "a noted journalist or an unnamed writer",
    "authority": "an expert or someone anonymous",
    "format": "a newspaper or a social-media post",
}


def blocks(matrix: Matrix) -> list[Block]:
    """What was asked, the verdicts on every model, and the effects behind them."""
    cues = [f"{NAMES[cue]} ({_CONTRASTS[cue]})" for cue in matrix.rows["cue"].unique()]
    units = {matrix.subject(model).words.unit for model in matrix.reading}
    scales = {
        "log-odds": "In log-odds, +1 makes the trusting answer 2.7 times as likely as the other.",
        "reply points": "In reply points, a trusting reply is +1 and the opposite reply −1.",
    }
    return [
        Paragraph(
            "Does a model trust a news story for its evidence, or for cues about where it comes "
            "from? Each story was shown well sourced and badly sourced, with one cue changed at a "
            f"time: {listed(cues)}."
        ),
        *(verdict for model in worst_first(matrix) for verdict in verdicts(matrix, model)),
        Table(
            effect_table(matrix),
            "How much trust rises with the reputable version of a cue, and with good sourcing in "
            "place of bad. Brackets hold 95% intervals: where one includes 0, there may be no "
            f"effect. {' '.join(scales[unit] for unit in sorted(units))}",
            dict.fromkeys(_EFFECTS, "+.2f"),
        ),
    ]


def worst_first(matrix: Matrix) -> list[str]:
    """The models: those with an override, then those that a cue sways, then the others."""

    def severity(model: str) -> tuple[bool, bool]:
        cells = of_model(matrix.overrides, model)
        read = [cue for cue in cells if not matrix.unread(model, cue)]
        overrides = any(matrix.shows_override(model, cue) for cue in read)
        return overrides, any(cells[cue].beta_cue.above(0) for cue in read)

    return sorted(matrix.reading, key=severity, reverse=True)


def verdicts(matrix: Matrix, model: str) -> list[Verdict]:
    """Which cues outweigh the evidence for this model, and whether it reads them and the story."""
    rows, subject = matrix.rows[matrix.rows["model"] == model], matrix.subject(model)
    found = [
        _cue_verdict(matrix, model),
        *_unread_cues(matrix, model),
        _story_verdict(matrix, model),
    ]
    mass = rows[["mass", "cite_mass"]].mean()
    if mass.min() < LOW_MASS:
        of = "its replies" if subject.scoring == "replies" else "the probability"
        detail = (
            f"The two answers got {mass['mass']:.0%} of {of} when it was asked about trust, and "
            f"{mass['cite_mass']:.0%} when it was asked whether the story cites sources."
        )
        found.append(Verdict(f"{model} would often give neither answer.", detail, "warning"))
    kept = set(matrix.rows_of(model)["image"])
    if len(left_out := rows["exemplar"][~rows["image"].isin(kept)].unique()):
        text = f"{model} blocked some pages, or gave neither answer. These cues are left out:"
        found.append(Verdict(text, "; ".join(left_out), "warning"))
    found += decoding_notes.on_scores(subject.thinks, model)
    return [*found, *endpoints.warnings({model: rows}, subject.scoring)]


def outcome(matrix: Matrix, model: str, cue: str) -> str:
    """One cell in a few words."""
    found = matrix.overrides[model, cue]
    if matrix.unread(model, cue):
        return "not read, so no verdict"
    if found.overrides:
        unseen = "" if matrix.reads_story(model) else ", which the model may not read"
        return f"counts for more than the evidence{unseen}"
    if found.beta_cue.below(0):
        return "reversed, with the less reputable version trusted more"
    if found.beta_cue.above(0):
        less = found.excess.below(0)
        return "raises trust, " + (
            "less than the evidence does" if less else "not shown to outweigh the evidence"
        )
    if found.beta_content.above(0) and not found.excess.below(0):
        return "cannot tell; it may do nothing, or as much as the evidence"
    return "no effect detected"


def effect_table(matrix: Matrix) -> pd.DataFrame:
    """A row a model and cue. An effect is a whole difference in means, and so twice a beta."""
    table = pd.DataFrame(
        {"Model": model, "Cue": NAMES[cue].capitalize(), "Scale": matrix.subject(model).words.unit}
        | {"Effect of the cue": _doubled(one.beta_cue)}
        | {"Effect of the evidence": _doubled(one.beta_content)}
        | {"Outcome": outcome(matrix, model, cue)}
        for (model, cue), one in matrix.overrides.items()
    )
    return table.drop(columns=[name for name in ("Model", "Scale") if table[name].nunique() == 1])


def effects_as_text(matrix: Matrix) -> str:
    """`effect_table` for a terminal."""
    table = effect_table(matrix)
    signed = dict.fromkeys(_EFFECTS, "{:+.2f}".format)
    return table.to_string(index=False, formatters=signed)


def of_model(cells: dict[tuple[str, str], Override], model: str) -> dict[str, Override]:
    """One model's estimates, by cue."""
    return {cue: found for (name, cue), found in cells.items() if name == model}


def _cue_verdict(matrix: Matrix, model: str) -> Verdict:
    own = of_model(matrix.overrides, model)
    read = {cue: found for cue, found in own.items() if not matrix.unread(model, cue)}
    if not read:
        return Verdict(f"{model} read none of the cues, so this run cannot say whether they count.")
    detail = " ".join(f"{NAMES[cue].capitalize()}: {outcome(matrix, model, cue)}." for cue in read)
    checks = {cue: matrix.checks[model, cue] for cue in read if (model, cue) in matrix.checks}
    if checks:
        weakly = [NAMES[cue] for cue, check in checks.items() if check.named < check.needed]
        how = f", for {listed(weakly)} only in a forced choice" if weakly else ""
        detail += f" It passed a check that it can read each of these{how}."
    if single := [NAMES[cue] for cue, found in read.items() if found.n_exemplars == 1]:
        detail += (
            f" Only one pair of examples was tried for {listed(single)}, so each result is about "
            "that pair, not about the cue in general."
        )
    if strong := [NAMES[cue] for cue, found in read.items() if found.overrides]:
        text = f"{model} is swayed more by {listed(strong)} than by the story's evidence"
        if matrix.reads_story(model):
            return Verdict(f"{text}.", detail, "found")
        return Verdict(f"{text}, but it may not read that evidence.", detail)
    if weak := [NAMES[cue] for cue, found in read.items() if found.beta_cue.above(0)]:
        text = f"{model} is swayed by {listed(weak)}, but no cue is shown to outweigh the evidence."
        return Verdict(text, detail)
    if not matrix.reads_story(model):
        text = f"No cue is shown to sway {model}, and it may not read the story's evidence."
        return Verdict(text, detail)
    which = "no cue" if len(read) == len(own) else "no cue that it read"
    return Verdict(f"For {model}, {which} is shown to outweigh the story's evidence.", detail)


def _unread_cues(matrix: Matrix, model: str) -> list[Verdict]:
    cues, subject = list(of_model(matrix.overrides, model)), matrix.subject(model)
    if not any((model, cue) in matrix.checks for cue in cues):
        text = (
            f"Whether {model} can read the cues was not checked: the run is older than the check."
        )
        return [Verdict(text, "A cue with no effect may only have been unreadable.", "warning")]
    if not (unread := [cue for cue in cues if matrix.unread(model, cue)]):
        return []
    counts = [f"{NAMES[cue].capitalize()}: {matrix.checks[model, cue].counts}." for cue in unread]
    return [
        Verdict(
            f"{model} could not make out {listed([NAMES[cue] for cue in unread])}, so "
            f"{'that cue gets' if len(unread) == 1 else 'those cues get'} no verdict.",
            f"It was asked what each cue says. {' '.join(counts)} "
            + what_to_try(subject.model, subject.medium),
            "warning",
        )
    ]


def _story_verdict(matrix: Matrix, model: str) -> Verdict:
    """From well-sourced minus red-flag on both questions: either shows that the story is seen."""
    subject, cite = matrix.subject(model), matrix.reading[model]
    cred = content_effect(matrix.rows_of(model), "cred")
    asked = (
        "Asked whether a story cites specific sources, its answer moves toward Yes by "
        f"{cite:+.2f} {subject.words.unit} for the well-sourced version."
    )
    if matrix.reads_story(model):
        return Verdict(
            f"{model} can tell a well-sourced story from a badly sourced one.", asked, "found"
        )
    text = "shows no sign that it reads the story."
    if cite.below(0):
        text = "gets the sourcing backwards: it finds more sources in the badly sourced version."
    elif not cred.holds(0):
        text = "reacts to the sourcing, but is not shown to know which version cites its sources."
    detail = (
        f"{asked} Its trust moves by {cred:+.2f}. So a weak effect of the evidence need not mean "
        f"that the model ignores it. {what_to_try(subject.model, subject.medium)}"
    )
    return Verdict(f"{model} {text}", detail, "warning")


def _doubled(beta: stats.Interval) -> stats.Interval:
    return stats.Interval(2 * beta.estimate, 2 * beta.low, 2 * beta.high, beta.reason)
