"""The report's opening: each stage's verdict, and any warning that the rows call for."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from credmech.report import Block, Heading, NotRun, Paragraph, Verdict
from credmech.studies.brand import endpoints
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
from credmech.studies.brand.questions import CRED, LOW_MASS
from credmech.study import Skip

_SCALES = {
    "logprobs": "Scores are log-odds: +1 makes {0.yes} 2.7 times as likely against {0.no}.",
    "replies": "Scores are reply points: +1 for {0.yes}, and -1 for {0.no}.",
}
_QUICK_STUDY = {"The prior": prior.verdict, "Patching": patching.verdict}
_FULL_STUDY = {
    "Source against content": override.verdict,
    "Robustness": robustness.verdict,
    "Where the cue travels": cue.verdict,
    "Brand against content patching": axes.verdict,
    "The SAE and its features": features.verdict,
    "Steering against the override": steering.verdict,
    "The look of a page": battery.verdict,
    "Name against logo": channels.verdict,
}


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
    not_run: dict[str, list[str]] = defaultdict(list)
    if results.finding == "readable, no prior detected":
        yield from prior.single_outlets(results)
    yield from _verdicts(results, _QUICK_STUDY, not_run)
    if results.ran("prior"):
        yield from _warnings(results)
    yield from endpoints.warnings(results.files, results.scoring)
    if not results.quick:
        yield from _verdicts(results, _FULL_STUDY, not_run)
        if reason := results.why_not("screenshots"):
            not_run[reason].append("Real screenshots")
    yield from (NotRun("; ".join(names), reason) for reason, names in not_run.items())


def _verdicts(
    results: Results, verdicts: dict[str, Callable[..., Verdict]], not_run: dict[str, list[str]]
) -> Iterator[Verdict]:
    for what, verdict in verdicts.items():
        try:
            yield verdict(results)
        except Skip as reason:
            not_run[str(reason)].append(what)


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
        yield Verdict(
            f"The model seldom answers {asked.yes} or {asked.no}.",
            f"It puts {mass:.1%} of its probability on the two words, so the scores compare "
            "answers that it is unlikely to give.",
            "warning",
        )
