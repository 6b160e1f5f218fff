"""The report, section by section.

Each module computes its tables and figures from a run's results. Its sentences are in the template
of the same name.
"""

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

MakeBlocks = Callable[[Results], Iterable[Block]]


def _section(title: str, stage: str | None, blocks: MakeBlocks) -> MakeBlocks:
    """A heading, and then the blocks, or why `stage` was not run.

    A section that uses several stages gives None, and reports the missing ones itself.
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
    _section("Does the name change its trust?", "prior", prior.blocks),
    _section("Does its trust follow the ratings?", "prior", calibration.blocks),
    _section("Does the look of a page matter?", "battery", battery.blocks),
    _section("Which part of the masthead matters?", "battery", channels.blocks),
    _section("Does the name override the evidence?", "override", override.blocks),
    _section("Other wordings, languages and pages", "prompts", robustness.blocks),
    _section("Probes: where can credibility be read?", "probes", probes.blocks),
    _section("Patching: where does the effect arrive?", "patching", patching.blocks),
    _section("When is the name read?", None, cue.blocks),
    _section("Do the name and the evidence take the same route?", "axes", axes.blocks),
    _section("Attention, MLP and image tokens", "sites", axes.site_blocks),
    _section("Which features follow the name?", "sae", features.blocks),
    features.cause_blocks,
    _section("Steering: can the name's effect be reduced?", "steering", steering.blocks),
    _section("A prompt instead of steering", "override", steering.prompt_blocks),
]
