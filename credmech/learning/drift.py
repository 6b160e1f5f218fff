"""How far an edit moves the next-token distributions of prompts that should stay as they were."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import Add, Op
from credmech.engine import Engine, PlacedEdit, Row, with_graph
from credmech.errors import CredmechError
from credmech.learning.fitting import EditedPrompts
from credmech.model.text.encoded import Encoded
from credmech.positions import parts_of
from credmech.readouts.reductions import Logits, Reduce, ReduceReads, run_sizes

_MOST_READS = 16
"""A long prompt is read at this many random positions in a step, which estimates their mean."""


def drift(
    engine: Engine, kept: EditedPrompts, indices: Sequence[int], op: Op, generator: torch.Generator
) -> Float[Tensor, " prompt"]:
    """Each prompt's mean KL(unedited ‖ edited) from the first edited token on, with its graph.

    Unedited distributions are too large to remember. They are computed again, from the same start.
    """
    edited, unedited, no_change = [], [], Add(torch.zeros(1), 0.0)
    for index in indices:
        prompt = kept[index]
        if not (positions := _edited_positions(kept, prompt)):
            raise CredmechError(
                f"at={kept.at!r} names no token of {prompt.label}, so keeping it would hold "
                "nothing. For generated tokens, keep replies."
            )
        reads = _reads(prompt, 0 if kept.site.in_encoder else positions[0], generator)
        row = Row(prompt, reads=reads, reduce=_LogSoftmax())
        edit = PlacedEdit(kept.site, positions, op)
        edited.append(with_graph(replace(row, edits=[edit])))
        if not kept.site.in_encoder:  # An edit that adds 0 gives it that start, and that rounding.
            row = with_graph(replace(row, edits=[replace(edit, op=no_change)]))
        unedited.append(row)
    by_prompt = []
    for before, after in zip(engine.run(unedited), engine.run(edited), strict=True):
        log_p, log_q = before.value.detach(), after.value
        # A model may rule tokens out with −inf, and 0 log 0 is 0.
        terms = log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)
        by_prompt.append(terms.sum(-1).mean())
    return torch.stack(by_prompt).cpu()


def _edited_positions(kept: EditedPrompts, prompt: Encoded) -> Sequence[int]:
    """In a reply, "last" is its own last token. While it was generated, that was its prompt's."""
    positions = kept.positions(prompt)
    if prompt.given is None or "last" not in parts_of(kept.at):
        return positions
    return sorted({prompt.n_given - 1, *positions})


def _reads(prompt: Encoded, first: int, generator: torch.Generator) -> list[int]:
    """Positions from `first` on, and none that comes before an image's last token."""
    first = max([first, *prompt.spans.get("image", ())])
    drawn = torch.randperm(len(prompt.ids) - first, generator=generator)[:_MOST_READS]
    return sorted((first + drawn).tolist())


class _LogSoftmax(Reduce):
    """All log-probabilities, left on their device."""

    @classmethod
    def together(cls, runs: ReduceReads, logits: Logits) -> list[Logits]:
        return list(logits.log_softmax(-1).split(run_sizes(runs)))
