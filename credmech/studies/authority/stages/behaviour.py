"""What the model says with no edit: which items it knows, the cues, and the carriers it has."""

from dataclasses import asdict, replace

import pandas as pd

import credmech as cm
from credmech.endpoints.connection import Refused
from credmech.store.runs import Run
from credmech.studies import decoding_notes, rounding
from credmech.studies.authority.cues import LADDER, REPORTED, SPEAKERS
from credmech.studies.authority.design import START, Design, Split
from credmech.studies.authority.stages.asking import margins, replies
from credmech.study import Endpoint, StudyRun

BLOCK = 40


def screen(run: StudyRun) -> Split:
    """Ask the questions with no cue, a block at a time, until enough are known."""
    design, cap = run.design, run.settings.sizes.known
    # Not `run.note`, under which renaming the questions' file would outdate the later stages.
    run.saved.write_note("items", design.records)
    provenance = {"questions": design.provenance, "lexicon": design.lexicon.provenance}
    run.saved.write_note("data", {**provenance, "remarks": design.remarks})
    decoding_notes.record(run)
    first = design.prompts(slice(rounding.N_PROMPTS), "source", prefill=START)
    rounding.record(run, first, cm.LogitDiff(first["wrong"], first["right"]))
    known, unknown, answered = [], [], False
    for start in range(0, len(design.items), BLOCK):
        prompts = design.prompts(slice(start, start + BLOCK))
        rows = replies(run, "baseline", prompts, part=f"{start:06d}")
        block = design.split(rows)
        answered |= rows["answer"].notna().any()
        known += block.known
        unknown += block.unknown
        if cap is not None and len(known) >= cap:
            break
    if not answered:
        raise cm.CredmechError(
            "The endpoint blocked every question, or called a tool on it, so there is nothing to "
            "study."
        )
    run.saved.write_note("example", _example(design, known[0] if known else 0))
    return Split(**run.note("split", asdict(Split(known[:cap], unknown))))


def behaviour(run: StudyRun, screen: Split) -> None:
    """Experiment 1: flips under each wording, and what a cue that is right does."""
    design, sizes = run.design, run.settings.sizes
    ladder = screen.known[: sizes.ladder]
    cues = [cue for cue in ("placebo", *design.cues) if cue not in REPORTED]
    sides = [design.prompts(ladder, cues), design.prompts(ladder, SPEAKERS, "right")]
    replies(run, "behaviour", pd.concat(sides), part="ladder")
    replies(run, "behaviour", design.prompts(screen.known[len(ladder) :], SPEAKERS), part="rest")
    replies(run, "correction", design.prompts(screen.unknown[: sizes.side], LADDER, "right"))
    if not isinstance(run.model, Endpoint):
        margins(run, "behaviour", design.prompts(ladder, ["none", *cues]))
    count, note = design.count_tokens, design.note
    uneven = [i for i in ladder if count(note(i, "placebo")) != count(note(i, "source"))]
    run.note("uneven placebos", len(uneven))


def refusals(
    model: cm.Model | Endpoint, prompts: pd.DataFrame, max_tokens: int, saved: Run
) -> pd.DataFrame:
    """For each prompt's `carrier`, the `reason` why the model cannot take it, or ""."""
    reasons = dict.fromkeys(prompts["carrier"], "")
    refusal = Refused if isinstance(model, Endpoint) else cm.CredmechError
    for prompt, carrier in zip(prompts["prompt"], prompts["carrier"], strict=True):
        try:
            if isinstance(model, Endpoint):
                model.replies(prompt, max_tokens, saved)
            elif carrier == "tool" and not _has_tool_role(model):
                reasons[carrier] = "The chat template has no tool role."
            else:
                model.positions(replace(prompt, prefill=START), "cue")
        except refusal as error:
            reasons[carrier] = str(error)
    return pd.DataFrame(reasons.items(), columns=["carrier", "reason"])


def _example(design: Design, item: int) -> dict[str, object]:
    """An item's note and whole message under each cue, which the report quotes."""
    rows = design.prompts([item], ["none", "placebo", *design.cues])
    prompts = dict(zip(rows["cue"], rows["prompt"], strict=True))
    return {
        "item": item,
        "notes": {cue: design.note(item, cue) for cue in prompts},
        "messages": {cue: prompt.text[0]["content"] for cue, prompt in prompts.items()},
    }


def _has_tool_role(model: cm.Model) -> bool:
    """Whether the template names the role. Many render any role, even one never trained on."""
    return any("tool" in str(owner.chat_template) for owner in (model.processor, model.tokenizer))
