"""The report, section by section. Each table and figure is a function of a run's results."""

from collections.abc import Callable, Iterable, Iterator

from credmech.report import Block, Heading
from credmech.studies.brand.chain.design import QUICK_STAGES
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections import (
    axes,
    battery,
    calibration,
    channels,
    cue,
    features,
    findings,
    method,
    override,
    patching,
    prior,
    probes,
    robustness,
    steering,
)

Section = Callable[[Results], Iterable[Block]]


def _section(title: str, stage: str | None, blocks: Section) -> Section:
    """Under its title, a section's blocks or why its stage was not run.

    One that rests on several stages names none, and says itself which it lacks.
    """

    def section(results: Results) -> Iterator[Block]:
        if stage in QUICK_STAGES or not results.quick:
            yield Heading(title)
            results.require(stage or "pages")
            yield from blocks(results)

    return section


REPORT = [
    findings.blocks,
    _section("What was measured", "prior", method.pages),
    _section("Can the model read the outlet's name?", "reading", method.legibility),
    _section("The prior", "prior", prior.blocks),
    _section("Does the prior follow the ratings?", "prior", calibration.blocks),
    _section("Does the look of a page matter?", "battery", battery.blocks),
    _section("Which part of the masthead matters?", "battery", channels.blocks),
    _section("Does the brand override the content?", "override", override.blocks),
    _section("Robustness: other words, languages and pages", "prompts", robustness.blocks),
    _section("Probes: where can credibility be read?", "probes", probes.blocks),
    _section("Patching: where does the effect arrive?", "patching", patching.blocks),
    _section("Where does the cue travel?", None, cue.blocks),
    _section("Do the brand and the content take the same route?", "axes", axes.blocks),
    _section("Attention, MLP and image tokens", "sites", axes.site_blocks),
    _section("Features: what is the prior made of?", "sae", features.blocks),
    features.cause_blocks,
    _section("Steering: can the override be turned down?", "steering", steering.blocks),
    _section("A prompt instead of steering", "override", steering.prompt_blocks),
]
