"""Check a list of edits against a model, and resolve their `at` for each prompt."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from credmech.edits import Edit, ops
from credmech.edits.monitor import Watch
from credmech.engine.placing.default_tokens import DefaultTokens
from credmech.engine.placing.everywhere import stream_inputs
from credmech.engine.placing.functions import is_stochastic, require_rowwise_gradient
from credmech.engine.placing.gates import (
    ConditionalEdit,
    EditAtSites,
    names_only_thoughts,
    with_watches,
)
from credmech.engine.placing.joint_spans import with_joint_spans
from credmech.engine.rows import PlacedEdit
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import Turn
from credmech.sites import Site

_TRIAL_PATTERNS = 8


class BoundEdits:
    """Edits that have been checked against a model and a number of prompts.

    `with_gradients` says that gradients will flow to the tensors in a user's functions.
    """

    def __init__(
        self, model: Model, edits: Edit | Iterable[Edit], prompts: int, with_gradients: bool = False
    ) -> None:
        with model.anatomy.locked():
            self._edits = with_watches(as_edits(edits), partial(sites_of, model, prompts=prompts))
            self._is_stochastic = cache(partial(_is_stochastic, model, with_gradients))
            for bound in self._edits:
                if not bound.edit.site.spec.by_key:
                    self._is_stochastic(bound.edit.ops[0], bound.sites[0], 0)
        self._prompts = prompts
        self._is_prefix_lm = model.anatomy.is_prefix_lm
        self._tokens = DefaultTokens(model)
        self._joint = cache(ops.Project.joint)

    def place(self, prompt: Encoded, index: int, reply: int) -> list[PlacedEdit]:
        """The edits for the prompt of that index, followed by `reply` tokens."""
        by_site: dict[Site, list[PlacedEdit]] = {}
        for bound in self._edits:
            edit, sites = bound.edit, bound.sites
            if _awaits_a_tool(edit, prompt):
                continue
            if edit.needs_bos and prompt.bos is False:
                raise CredmechError(
                    f"The SAE at {edit.site} was trained on text that begins with a BOS token, and "
                    f"{prompt.label} has none. Put model.tokenizer.bos_token before each text, "
                    "for the unedited model too."
                )
            positions = self._tokens.positions(edit, prompt, reply)
            keys = None if edit.keys is None else prompt.positions_in(edit.site, edit.keys, reply)
            if not positions or (keys is not None and not keys):
                continue
            if keys is not None and not (edit.site.in_encoder or self._is_prefix_lm):
                _require_visible_keys(edit, prompt, positions, keys)
            if edit.unclear_rows in (self._prompts, len(positions)):
                raise CredmechError(
                    f"The values for {edit.selection} have {edit.unclear_rows} rows: one a head, "
                    "or one a prompt or position? For the latter keep the head's axis, as in "
                    "z[..., [2], :]; for the former give just that head's row."
                )
            random = self._is_stochastic(edit.ops[0], sites[0], _n_keys(edit, prompt))
            for site in sites:
                op = edit.op_at(site, index)
                _require_count(op, len(positions), edit, prompt)
                placed = PlacedEdit(site, positions, op, edit.shape, random, keys)
                parts = [placed] if op.only_reads else self._tokens.split(edit, placed)
                by_site.setdefault(site, []).extend(
                    _with_conditions(p, bound, prompt) for p in parts
                )
        return [e for at_site in by_site.values() for e in with_joint_spans(at_site, self._joint)]


def _awaits_a_tool(edit: Edit, prompt: Encoded) -> bool:
    """Whether a gate reads all tools' results, in a prompt that has none. It then stays shut."""
    messages = prompt.transcript.chat.messages if prompt.transcript else []
    watch = edit.ops[0]
    reads_tools = isinstance(watch, Watch) and watch.gate and watch.gate.at == Turn("tool")
    return bool(reads_tools) and all(message["role"] != "tool" for message in messages)


def _with_conditions(placed: PlacedEdit, bound: EditAtSites, prompt: Encoded) -> PlacedEdit:
    watches = () if bound.watch is None else (bound.watch,)
    if_thinking = keys_if_thinking = False
    if prompt.may_think:
        if_thinking, keys_if_thinking = map(names_only_thoughts, (bound.edit.at, bound.edit.keys))
    if not (watches or if_thinking or keys_if_thinking):
        return placed
    return ConditionalEdit(
        **vars(placed), watches=watches, if_thinking=if_thinking, keys_if_thinking=keys_if_thinking
    )


def bind_conditions(
    model: Model, conditions: Mapping[Any, Edit | Iterable[Edit]], prompts: int
) -> list[BoundEdits]:
    """Each condition's edits, from `{label: edits}`."""
    if not isinstance(conditions, Mapping) or not conditions:
        raise CredmechError(
            "Give a dict with one or more conditions, such as {'plain': [], 'edited': [edit]}."
        )
    with model.anatomy.locked():
        return [BoundEdits(model, edits, prompts) for edits in conditions.values()]


def as_edits(edits: Edit | Iterable[Edit]) -> list[Edit]:
    """A list of edits from one or many."""
    listed = list(edits) if isinstance(edits, Iterable) else [edits]
    for edit in listed:
        if not isinstance(edit, Edit):
            raise CredmechError(
                f"edits= takes edits such as steer's and ablate's, not a {type(edit).__name__}. "
                "Of a dict, pick a site; of a learned edit, take .edit. For hook functions, use "
                "`with model.hooks(...)`."
            )
    return listed


def sites_of(model: Model, edit: Edit, prompts: int) -> list[Site]:
    """The sites that an edit stands for. Raises unless it fits the model and that many prompts."""
    in_stream = edit.site.spec.in_stream and not edit.site.in_encoder
    width = math.prod(edit.shape) if edit.shape and in_stream else None
    what = "probe" if edit.ops[0].only_reads else "edit"
    model.require(edit.origin, width, f"the {what} at {edit.site}")
    if edit.prompts not in (None, prompts):
        raise CredmechError(
            f"The edit at {edit.site} has values for {edit.prompts} prompts, not {prompts}."
        )
    if edit.site.spec.by_key and not edit.ops[0].without_selection.any_width:
        raise CredmechError(
            f"{edit.site.kind} has one value for each key token, so it has no directions or means. "
            "Use block_attention, scale_attention, replace or zero."
        )
    if edit.module:
        require_own_output(model, model.sites(edit.site)[0], edit.module)
    if edit.everywhere:
        return stream_inputs(model)
    if edit.layers is None or not edit.site.in_block:
        return model.sites(edit.site)
    return model.sites(edit.site.kind, None if edit.layers == "all" else edit.layers)


def require_own_output(model: Model, site: Site, module: str) -> None:
    """OLMo and Gemma normalise a branch's output, and Granite scales it, before it is added."""
    point = model.anatomy.tower(site).usable(site.kind, site.layer)
    if point.path.partition(".")[0] != module or point.scale != 1:
        raise CredmechError(
            f"This SAE was trained on the output of a block's {module}. In {model.name}, {site} is "
            "what is added to the stream, which is not that output itself."
        )


def _require_visible_keys(
    edit: Edit, prompt: Encoded, queries: Sequence[int], keys: Sequence[int]
) -> None:
    """Swapped arguments would do nothing. Within an image, some models attend both ways."""
    between = range(queries[-1], keys[0] + 1)
    if len(between) > 1 and not set(between) <= set(prompt.spans.get("image", ())):
        raise CredmechError(
            f"No query at {edit.at!r:.80} can attend to a key at {edit.keys!r:.80}: in "
            f"{prompt.label} the keys all come later. Did you swap `queries` and `keys`?"
        )


def _n_keys(edit: Edit, prompt: Encoded) -> int:
    if not edit.site.spec.by_key or edit.ops[0].function is None:
        return 0
    return prompt.n_keys(edit.site)


def _is_stochastic(model: Model, with_gradients: bool, op: ops.Op, site: Site, n_keys: int) -> bool:
    """Whether a user's function draws random numbers, tried on activations of its site."""
    if op.function is None:
        return False
    rows = _trial_patterns(model, site, n_keys) if n_keys else model.anatomy.example(site)
    random = is_stochastic(op.function, rows)
    if with_gradients and not random:
        require_rowwise_gradient(op.function, rows)
    return random


def _trial_patterns(model: Model, site: Site, n_keys: int) -> torch.Tensor:
    shape = (_TRIAL_PATTERNS, model.anatomy.n_heads(site), n_keys)
    scores = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    rows = scores.softmax(-1) if site.spec.name == "pattern" else scores
    return rows.to(model.device)


def _require_count(op: ops.Op, count: int, edit: Edit, prompt: Encoded) -> None:
    held = op.without_selection.n_positions
    if held not in (None, count):
        raise CredmechError(
            f"The replacement at {edit.site} has {held} positions, and "
            f"at={edit.at!r} names {count} in {prompt.label}."
        )
