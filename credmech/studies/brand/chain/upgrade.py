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
    """The stages and parts that the folder must hold. It has no ledger to reveal a lost one."""
    article_of_block = [name for name in saved.settings["stimuli"]["articles"] for _ in SKINS]
    all_blocks = range(len(article_of_block))
    blocks: dict[str, Iterable[int]] = {"cred": all_blocks, "patching": all_blocks}
    blocks["reading"] = range(len(SKINS))

    def outcome(stage: str, prefix: str = "") -> Outcome:
        tables = {name: [prefix + name] for name in _TABLES.get(stage, [stage])}
        for name in tables.keys() & blocks.keys():
            tables[name] = [f"{prefix}{name}-{n:03d}" for n in sorted(blocks[name])]
        return Outcome(tables)

    stages = {stage: outcome(stage) for stage in QUICK_STAGES}
    if "chain" not in saved.settings:
        return Record(stages)
    note = saved.read_note("outcome")
    choice, reasons = note["choice"], note["not_run"]
    layer = choice["found_layer"] if choice["given_layer"] is None else choice["given_layer"]
    in_one_skin = {n for n in all_blocks if n % len(SKINS) == n // len(SKINS) % len(SKINS)}
    reported = {n for n in all_blocks if article_of_block[n] in choice["reported_articles"]}
    blocks |= {"override": all_blocks, "strength": in_one_skin - reported}
    blocks |= dict.fromkeys(["axes", "sites", "prompts"], in_one_skin)
    blocks |= dict.fromkeys(["signed", "steering", "held_out"], reported)
    stages["patching"].notes["choice"] = choice
    stages |= {stage: outcome(stage) for stage in (*_AT_ANY_LAYER, *_LANGUAGES)}
    stages |= {stage: outcome(stage, f"layer{layer}.") for stage in _AT_THE_LAYER}
    return Record(stages | {s: Outcome(not_run=reasons[s]) for s in stages if s in reasons})
