"""The report, section by section.

Each module computes its tables and figures from a run's results. The template of the same name
puts them in order, and has the sentences.
"""

from collections.abc import Callable, Iterator
from types import ModuleType

from credmech.report import Block, Heading
from credmech.studies.brand.chain.design import QUICK_STAGES
from credmech.studies.brand.chain.results import BrandResults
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


def _section(
    title: str, stage: str | None, module: ModuleType, *macros: str
) -> Callable[[BrandResults], Iterator[Block]]:
    """A heading and the blocks of the `macros`, by default "section"; or why `stage` was not run.

    The section ends at the first macro that needs another stage that was not run. One that uses
    several stages alike gives None for `stage`.
    """

    def section(results: BrandResults) -> Iterator[Block]:
        if stage in QUICK_STAGES or not results.quick:
            yield Heading(title)
            results.require(stage or "pages")
            for macro in macros or ["section"]:
                yield from module.PROSE.blocks(macro, results)

    return section


REPORT = [
    findings.blocks,
    _section("What was measured", "prior", method),
    _section("Can the model read the outlet's name?", "reading", method, "legibility"),
    _section("Does the name change its trust?", "prior", prior),
    _section("Does its trust follow the ratings?", "prior", calibration),
    _section("Does the look of a page matter?", "battery", battery),
    _section("Which part of the masthead matters?", "battery", channels, "steps", "logos"),
    _section("Does the name override the evidence?", "override", override),
    _section("Other wordings, languages and pages", "prompts", robustness, "variants", "shots"),
    _section("Probes: where can credibility be read?", "probes", probes),
    _section("Patching: where does the effect arrive?", "patching", patching),
    _section("When is the name read?", None, cue),
    _section("Do the name and the evidence take the same route?", "axes", axes),
    _section("Attention, MLP and image tokens", "sites", axes, "sites"),
    _section("Which features follow the name?", "sae", features, "correlations", "steering"),
    features.cause_blocks,
    _section("Steering: can the effect be reduced?", "steering", steering, "cut", "held_out"),
    _section("A prompt instead of steering", "override", steering, "prompt"),
]
