"""Read a folder of credmech 0.1 or 0.2, which saved each article in each skin by itself."""

from collections.abc import Iterable

from credmech.store.runs import SavedRun
from credmech.studies.brand.chain.design import QUICK_STAGES
from credmech.studies.brand.materials import SKINS
from credmech.study import Outcome, Record

# The stages that have other tables than one of their own name.
_TABLES = {
    "pages": [],
    "prior": ["cred"],
    "states": [],
    "probes": ["probes", "probe_choice"],
    "sae": ["sae", "features"],
    "steering": ["strength", "steering"],
    "battery": ["social", "labels", "texts"],
}
_AT_THE_LAYER = ("sae", "signed", "steering", "held_out")
_AT_ANY_LAYER = ("override", "axes", "sites", "prompts", "battery", "logos", "screenshots")
_LANGUAGES = ("language_es", "language_zh")


def record(saved: SavedRun) -> Record:
    """What it must hold follows from the design, so that a lost part is missed with no ledger."""
    article = [name for name in saved.settings["stimuli"]["articles"] for _ in SKINS]
    every = range(len(article))
    blocks: dict[str, Iterable[int]] = {"cred": every, "patching": every}
    blocks["reading"] = range(len(SKINS))

    def outcome(stage: str, prefix: str = "") -> Outcome:
        tables = {name: [prefix + name] for name in _TABLES.get(stage, [stage])}
        for name in tables.keys() & blocks.keys():
            tables[name] = [f"{prefix}{name}-{n:03d}" for n in sorted(blocks[name])]
        return Outcome(tables)

    stages = {stage: outcome(stage) for stage in QUICK_STAGES}
    if "chain" not in saved.settings:
        return Record(stages)
    noted = saved.read_note("outcome")
    choice, reasons = noted["choice"], noted["not_run"]
    layer = choice["found_layer"] if choice["given_layer"] is None else choice["given_layer"]
    leading = {n for n in every if n % len(SKINS) == n // len(SKINS) % len(SKINS)}
    reported = {n for n in every if article[n] in choice["reported_articles"]}
    blocks |= {"override": every, "strength": leading - reported}
    blocks |= dict.fromkeys(["axes", "sites", "prompts"], leading)
    blocks |= dict.fromkeys(["signed", "steering", "held_out"], reported)
    stages["patching"].notes["choice"] = choice
    stages |= {stage: outcome(stage) for stage in (*_AT_ANY_LAYER, *_LANGUAGES)}
    stages |= {stage: outcome(stage, f"layer{layer}.") for stage in _AT_THE_LAYER}
    return Record(stages | {s: Outcome(not_run=reasons[s]) for s in stages if s in reasons})
