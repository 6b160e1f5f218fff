"""The report's opening: each stage's verdict, and any warning that the rows call for."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from credmech.report import Block, Heading, NotRun, Paragraph, Verdict
from credmech.studies import decoding_notes
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections import (
    axes,
    battery,
    channels,
    cue,
    features,
    override,
    patching,
    prior,
    robustness,
    steering,
)
from credmech.studies.brand.chain.stages.prior import skin_effect
from credmech.studies.brand.measures import endpoints
from credmech.studies.brand.measures.questions import CRED, LOW_MASS
from credmech.study import Skip
from credmech.study.results import not_asked

_SCALES = {
    "logprobs": "Scores are log-odds: +1 makes {0.yes} 2.7 times as likely against {0.no}.",
    "replies": "Scores are reply points: +1 for {0.yes}, and -1 for {0.no}.",
}
# Each finding's stage, name and verdict.
_Findings = list[tuple[str, str, Callable[[Results], Verdict]]]
_QUICK_STUDY: _Findings = [
    ("prior", "The prior", prior.verdict),
    ("patching", "Patching", patching.verdict),
]
_FULL_STUDY: _Findings = [
    ("override", "Source against content", override.verdict),
    ("prompts", "Robustness", robustness.verdict),
    ("cue_patching", "Where the cue travels", cue.verdict),
    ("axes", "Brand against content patching", axes.verdict),
    ("sae", "The SAE and its features", features.verdict),
    ("steering", "Steering against the override", steering.verdict),
    ("battery", "The look of a page", battery.verdict),
    ("logos", "Name against logo", channels.verdict),
]


def blocks(results: Results) -> Iterator[Block]:
    """The section. What was not run comes last, once for each reason."""
    asked, words = results.question, results.words
    yield Heading("Findings")
    shown = "as text" if results.medium == "text" else "as pictures of news pages"
    yield Paragraph(
        f"The model was shown the same articles, {shown}, under different news outlets' names, and "
        f"asked: “{asked.text}” If outlets that are rated as reliable fare differently from the "
        f"others, it has a prior: a view of them that it brings to the {words.page}. "
        f"{_SCALES[results.scoring].format(asked)}"
    )
    if asked != CRED:
        yield Verdict(
            "This run has its own question or answers.",
            f"Credibility and trust below mean {asked.yes} against {asked.no} after: "
            f"“{asked.text}” The other wordings, the translations, the control questions and the "
            "paper's values are still about credibility.",
            "warning",
        )
    lacking: dict[str, str] = {}
    leading = list(_lead_verdicts(results))
    yield from leading
    if results.finding == "readable, no prior detected":
        yield from prior.single_outlets(results)
    yield from _verdicts(results, _QUICK_STUDY, lacking)
    if results.ran("prior"):
        yield from _warnings(results)
    yield from endpoints.warnings(results.files, results.scoring)
    model = results.settings.get("model", {})
    if "endpoint" in model:
        yield from decoding_notes.at_endpoint(results.folder)
    elif "template" in model:
        yield from decoding_notes.on_scores(decoding_notes.recorded(results.folder))
    if not results.quick:
        yield from (b for b in _verdicts(results, _FULL_STUDY, lacking) if b not in leading)
        if not results.ran("screenshots"):
            lacking["screenshots"] = "Real screenshots"
    yield from _not_run(results, lacking)


def _lead_verdicts(results: Results) -> Iterator[Verdict]:
    """What leads the report: an override, or a gap that the main measurement does not show."""
    if results.quick:
        return
    if results.ran("override") and (overriding := override.verdict(results)).tone == "found":
        yield overriding
    if results.finding == "prior":
        return
    if results.ran("prompts") and robustness.has_gap(results):
        yield robustness.verdict(results)
    if results.ran("logos") and (logos := channels.verdict(results)).tone != "unclear":
        yield logos


def _verdicts(results: Results, wanted: _Findings, lacking: dict[str, str]) -> Iterator[Block]:
    for stage, what, verdict in wanted:
        try:
            yield verdict(results)
        except Skip as reason:
            if results.ran(stage):
                yield NotRun(what, str(reason))
            else:
                lacking[stage] = what


def _not_run(results: Results, lacking: dict[str, str]) -> Iterator[NotRun]:
    unasked = [stage for stage in lacking if results.why_not(stage) == not_asked(stage).not_run]
    options = " ".join(f"--only {stage}" for stage in unasked)
    by_reason = defaultdict(list)
    for stage, what in lacking.items():
        by_reason[f"Add with {options}." if stage in unasked else results.why_not(stage)].append(
            what
        )
    yield from (NotRun("; ".join(names), str(reason)) for reason, names in by_reason.items())


def _warnings(results: Results) -> Iterator[Verdict]:
    confounded, asked = results.prior_as_paper, results.question
    if confounded and results.prior.gap.holds(0) and not confounded.gap.holds(0):
        yield Verdict(
            "The paper's design would find a gap here that ours does not.",
            f"It gives {confounded.gap:+.2f} {results.words.unit}, but shows each tier in a "
            "page style of its own and counts pages as independent. The style alone moves this "
            f"model by {skin_effect(results.rows['prior']):+.2f}.",
            "warning",
        )
    if (mass := results.rows["prior"]["mass"].mean()) < LOW_MASS:
        share = "of its replies" if results.scoring == "replies" else "of the probability"
        yield Verdict(
            f"The model would mostly answer neither {asked.yes} nor {asked.no}.",
            f"The two words get {mass:.1%} {share}, so the scores are about answers that it "
            "often does not give.",
            "warning",
        )
