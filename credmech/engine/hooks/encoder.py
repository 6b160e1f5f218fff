"""Edits and taps in the image encoder.

To the decoder, an edited image is simply another image. So a row's encoder edits move into its
prompt, under a key of their own, and planning goes on as if they were not there.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from credmech.engine.hooks.pass_hooks import PassHooks
from credmech.engine.layout import PatchLayout
from credmech.engine.rows import PlacedEdit, Row, RowOutcome, Tap, all_finite
from credmech.engine.shortcuts import Shortcut, ShortcutError
from credmech.errors import CredmechError
from credmech.model.hooks.computed import agrees
from credmech.model.hooks.torch_hooks import first_tensor, override
from credmech.model.sites.anatomy import Anatomy
from credmech.model.text.encoded import Encoded


@dataclass(frozen=True, eq=False)
class EditedImagePrompt(Encoded):
    """A prompt whose images are encoded under `edits`. `unedited` is their key without those."""

    edits: Sequence[PlacedEdit] = ()
    unedited: str | None = None


def edits_of(prompt: Encoded) -> Sequence[PlacedEdit]:
    """The edits in a prompt's image encoder."""
    return prompt.edits if isinstance(prompt, EditedImagePrompt) else ()


def works_in_encoder(row: Row) -> bool:
    """Whether a row from `ImageVariants.split` edits or reads the image encoder."""
    return bool(row.encoder_taps or edits_of(row.prompt))


class ImageVariants:
    """Moves encoder edits into a row's prompt. Rows with the same edits of an image share a key."""

    def __init__(self) -> None:
        self._keys: dict[object, str] = {}
        self._prompts: dict[object, EditedImagePrompt] = {}
        self._numbers = count()

    def forget(self) -> None:
        """Let go of the edits so far. Their keys are never given again."""
        self._keys.clear()
        self._prompts.clear()

    def split(self, row: Row) -> Row:
        """The row with only the decoder's `edits` and `taps`."""
        edits = [edit for edit in row.edits if edit.site.in_encoder]
        taps = [tap for tap in row.taps if tap.site.in_encoder]
        if not edits and not taps:
            return row
        return replace(
            row,
            prompt=self._edited(row.prompt, edits) if edits else row.prompt,
            edits=[edit for edit in row.edits if not edit.site.in_encoder],
            taps=[tap for tap in row.taps if not tap.site.in_encoder],
            encoder_taps=taps,
        )

    def _edited(self, prompt: Encoded, edits: list[PlacedEdit]) -> EditedImagePrompt:
        content = [(e.site, e.op, tuple(e.positions), tuple(e.keys or ())) for e in edits]
        key = f"{prompt.image_key}, edit {next(self._numbers)}"
        key = self._keys.setdefault((prompt.image_key, *content), key)
        if (prompt, key) not in self._prompts:
            attributes = {field.name: getattr(prompt, field.name) for field in fields(prompt)}
            attributes |= {"image_key": key, "edits": edits, "unedited": prompt.image_key}
            self._prompts[prompt, key] = EditedImagePrompt(**attributes)
        return self._prompts[prompt, key]


def merge_encoder_taps(row: Row, outcome: RowOutcome) -> RowOutcome:
    """Put what was read in encoder and decoder back into the order of a row's taps."""
    for name in ("taps", "gradients"):
        if in_encoder := getattr(outcome, f"encoder_{name}"):
            sides = {True: iter(in_encoder), False: iter(getattr(outcome, name))}
            setattr(outcome, name, [next(sides[tap.site.in_encoder]) for tap in row.taps])
    return outcome


def require_finite_taps(row: Row, outcome: RowOutcome) -> None:
    """Raise if what a row read in the encoder is NaN or infinite."""
    for tap, rows in zip(row.encoder_taps, outcome.encoder_taps, strict=True):
        if not all_finite([tap], [rows]):
            raise CredmechError(
                f"NaN or infinite activations for {row.prompt.label} at {tap.site}."
            )


def encoder_hooks(prompt: Encoded, taps: Sequence[Tap], device: torch.device) -> PassHooks:
    """The hooks for a pass whose only images are this prompt's."""
    layout = PatchLayout(prompt, edits_of(prompt), taps, device)
    return PassHooks(layout, (), torch.is_grad_enabled())


def first_block(work: Sequence[PlacedEdit | Tap], depth: int) -> int:
    """The lowest block that must run for these."""
    return min((edit_or_tap.site.first_layer_needed for edit_or_tap in work), default=depth)


def replay(
    stack: ExitStack, anatomy: Anatomy, outputs: list[Any], first: int, unedited: int, check: bool
) -> bool:
    """Skip the blocks under `first` whose `outputs` are known, and add those under `unedited`.

    Each skipped block puts out what it did before, since a model may take features from any. With
    `check`, the highest runs all the same, and must give what it did when the others ran too.
    Returns whether that check is made.
    """

    def see(layer: int, block: nn.Module, args: Any, output: Any) -> None:
        if layer == len(outputs):
            outputs.append(_copy(output))
        elif not agrees(
            first_tensor(output).flatten(), first_tensor(outputs[layer]).flatten(), eps
        ):
            why = f"the encoder's block {layer} needs more of the lower blocks than their outputs"
            raise ShortcutError(why, {Shortcut.IMAGE}, [])

    skipped, eps = min(first, len(outputs)), anatomy.precision.eps
    checks = check and skipped > 1
    for layer, block in enumerate(anatomy.vision_blocks):
        if layer < skipped - checks:
            override(stack, block, "forward", partial(_copy, outputs[layer]))
        elif layer < unedited:
            stack.enter_context(block.register_forward_hook(partial(see, layer), prepend=True))
    return checks


def _copy(output: Any, /, *_: Any, **__: Any) -> Any:
    """What follows a block may write into its output."""
    if isinstance(output, Tensor):
        return output.clone()
    return type(output)(map(_copy, output)) if isinstance(output, tuple | list) else output
