"""The report's opening: each stage's verdict, and any warning that the rows call for."""

from collections import defaultdict
from collections.abc import Iterator

from credmech.report import Block, NotRun, Verdict
from credmech.studies import decoding_notes
from credmech.studies.brand.chain.results import BrandResults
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
from credmech.studies.brand.chain.sections.common import prose
from credmech.studies.brand.measures import endpoints
from credmech.studies.brand.measures.questions import CRED, LOW_MASS
from credmech.study import Skip
from credmech.study.results import not_asked

PROSE = prose(__name__, CRED=CRED, LOW_MASS=LOW_MASS)
# By stage: what to call it if it was not run, and its verdict.
_FINDINGS = {
    "prior": ("The name's effect", prior.verdict),
    "patching": ("Patching", patching.verdict),
    "override": ("Name against evidence", override.verdict),
    "prompts": ("Other wordings", robustness.verdict),
    "cue_patching": ("When the name is read", cue.verdict),
    "axes": ("The routes of name and evidence", axes.verdict),
    "sae": ("The SAE and its features", features.verdict),
    "steering": ("Steering", steering.verdict),
    "battery": ("The look of a page", battery.verdict),
    "logos": ("Name against logo", channels.verdict),
}
_QUICK = ("prior", "patching")


def blocks(results: BrandResults) -> Iterator[Block]:
    """The section. What was not run comes last, once for each reason."""
    verdicts: dict[str, Block] = {}
    missing: dict[str, str] = {}
    for stage in _QUICK if results.quick else _FINDINGS:
        title, verdict = _FINDINGS[stage]
        try:
            verdicts[stage] = verdict(results)
        except Skip as reason:
            if results.ran(stage):
                verdicts[stage] = NotRun(title, str(reason))
            else:
                missing[stage] = title
    if not results.quick and not results.ran("screenshots"):
        missing["screenshots"] = "Real screenshots"

    yield from PROSE.blocks("opening", results)
    for stage in _leading_stages(results, verdicts):
        yield verdicts.pop(stage)
    if results.finding == "readable, no prior detected":
        yield from prior.PROSE.blocks("single_outlets", results)
    yield from (verdicts.pop(stage) for stage in _QUICK if stage in verdicts)
    yield from _warnings(results)
    yield from verdicts.values()
    yield from _not_run(results, missing)


def _leading_stages(results: BrandResults, verdicts: dict[str, Block]) -> list[str]:
    """Whose verdicts come first: an override, or a gap that the main measurement does not show."""
    tones = {stage: block.tone for stage, block in verdicts.items() if isinstance(block, Verdict)}
    leading = ["override"] if tones.get("override") == "found" else []
    if results.finding != "prior":
        if "prompts" in tones and robustness.has_gap(results):
            leading.append("prompts")
        if tones.get("logos", "unclear") != "unclear":
            leading.append("logos")
    return leading


def _warnings(results: BrandResults) -> Iterator[Block]:
    yield from results.floor.verdicts()
    if results.ran("prior"):
        yield from PROSE.blocks("warnings", results)
    yield from endpoints.warnings(results.files, results.scoring)
    model = results.settings.get("model", {})
    if "endpoint" in model:
        yield from decoding_notes.at_endpoint(results.folder)
    elif "template" in model:
        yield from decoding_notes.on_scores(decoding_notes.recorded(results.folder))


def _not_run(results: BrandResults, missing: dict[str, str]) -> Iterator[NotRun]:
    unasked = [stage for stage in missing if results.why_not(stage) == not_asked(stage).not_run]
    options = " ".join(f"--only {stage}" for stage in unasked)
    by_reason = defaultdict(list)
    for stage, title in missing.items():
        reason = f"Add with {options}." if stage in unasked else results.why_not(stage)
        by_reason[reason].append(title)
    yield from (NotRun("; ".join(titles), str(reason)) for reason, titles in by_reason.items())
