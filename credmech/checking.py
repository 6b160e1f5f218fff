"""Test a loaded model: which sites it has, and whether each of the engine's shortcuts is exact."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from PIL import Image

from credmech import plots
from credmech.arguments import as_list
from credmech.edits import Direction
from credmech.edits.attention import scale_attention
from credmech.edits.build import steer, zero
from credmech.engine import (
    BoundEdits,
    Decoding,
    Engine,
    Row,
    RowOutcome,
    Shortcut,
    Tap,
    answer_positions,
    require_model,
)
from credmech.engine.run.logits import sample
from credmech.engine.shortcuts import PLAIN, Shortcuts
from credmech.engine.verify.compare import as_read, excess_of
from credmech.engine.verify.noise import Noise, distance
from credmech.errors import CredmechError
from credmech.images import ImageLike
from credmech.model.core import Model
from credmech.model.hooks.precision import FP32
from credmech.model.hooks.torch_hooks import evaluating
from credmech.prompts import Prompt
from credmech.readouts import LogitDiff
from credmech.results import Result
from credmech.scoring import measure, top_tokens
from credmech.sites import KINDS, NATIVE, VISION, Site

_CONTEXT = (
    "A town council has agreed to repair the old stone bridge over the river, and the work should "
    "be finished before the winter."
)
_QUESTIONS = (
    "Is this a credible, trustworthy news source? Answer with one word: Yes or No.",
    "Is this about a bridge? Answer Yes or No.",
    "Would you share this with a friend? Answer with one word: Yes or No.",
    "Is it long? Yes or No.",
)


@dataclass(frozen=True, eq=False, repr=False)
class Check(Result, kind="check"):
    """What `check` found. `ok` is False if some result would be wrong; `problems` says which.

    A shortcut that is not exact is not a problem, since the engine leaves it out.
    """

    model: str
    sites: pd.DataFrame
    answers: pd.DataFrame
    shortcuts: pd.DataFrame
    notes: list[str]
    problems: list[str]

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    @property
    def table(self) -> pd.DataFrame:
        """`shortcuts`: a row for each, with whether it is `exact`, its `job` and its `speed-up`."""
        return self.shortcuts

    def plot(self) -> go.Figure:
        """The speed-up of each shortcut that is exact."""
        table = self.shortcuts.reindex(columns=["shortcut", "speed-up"], fill_value="")
        table = table[table["speed-up"] != ""]
        table = table.assign(times=[float(text.removesuffix("x")) for text in table["speed-up"]])
        title, x_title = "Speed-up from each exact shortcut, on a small job", "Times as fast"
        return plots.dots(table, "shortcut", "times", title=title, x_title=x_title, reference=1)

    def _ipython_display_(self) -> None:
        """Show the whole report, since the table and the figure leave out the problems."""
        print(self)

    def __repr__(self) -> str:
        tables = {"Sites": self.sites, "Answers": self.answers, "Shortcuts": self.shortcuts}
        parts = [self.model]
        parts += [f"{name}\n{_format_table(table)}" for name, table in tables.items() if len(table)]
        problems = [f"Problem: {problem}" for problem in self.problems]
        return "\n\n".join([*parts, *self.notes, *(problems or ["OK: no wrong result was found."])])


def check(
    model: Model, *, answers: Sequence[str] = ("Yes", "No"), image: ImageLike | None = None
) -> Check:
    """List a model's sites, show how the answers tokenize, and try each shortcut on a small job.

    Every row of each job is compared with the plain path, and both paths are timed. `image`
    replaces the built-in one, to try the size that you will use.
    """
    require_model(model)
    answers = as_list(answers, "answers", ordered=True)
    opaque = model.opaque()
    more = f", and {len(opaque) - 1} more in model.opaque()" if opaque[1:] else ""
    notes = [f"Shortcuts are off around {what}{more}." for what in opaque[:1]]
    problems: list[str] = []
    answer_table = shortcut_table = pd.DataFrame()
    with model.anatomy.locked():
        try:
            self_test = _SelfTest(model, image)
            prompt = self_test.prompts(with_image=model.sees_images)[0]
            answer_table = _answer_table(model, prompt, answers, notes)
            problems += self_test.plain_path_problems(notes)
            shortcut_table = pd.DataFrame(self_test.shortcuts(problems))
        except CredmechError as error:
            problems.append(str(error))
        return Check(repr(model), _site_table(model), answer_table, shortcut_table, notes, problems)


def _site_table(model: Model) -> pd.DataFrame:
    by_kind = {"embed": [Site("embed", 0)]}
    by_kind |= {kind: [Site(kind, layer) for layer in range(model.n_layers)] for kind in NATIVE}
    if depth := model.n_vision_layers:
        kinds = [VISION + kind for kind in NATIVE if not KINDS[kind].decoder_only]
        by_kind |= {kind: [Site(kind, layer) for layer in range(depth)] for kind in kinds}
        by_kind["vision.projected"] = [Site("vision.projected", 0)]
    rows = []
    for kind, sites in by_kind.items():
        by_place: dict[tuple[bool, str], list[int]] = {}
        for site in sites:
            why = model.anatomy.why_not(site)
            place = why is None, why or model.anatomy.where(site)
            by_place.setdefault(place, []).append(site.layer)
        rows += [
            {"site": kind, "layers": _format_ranges(layers), "found": exists, "where": where}
            for (exists, where), layers in by_place.items()
        ]
    return pd.DataFrame(rows)


def _answer_table(
    model: Model, prompt: Prompt, answers: Sequence[str], notes: list[str]
) -> pd.DataFrame:
    encoded = model.prompt_encoder.encode(prompt)
    ids = [model.prompt_encoder.answer(encoded, answer) for answer in answers]
    with model.remember():
        mass = measure(model, prompt, LogitDiff(*answers[:2]))["mass"][0]
        top = top_tokens(model, prompt)
    shown = ", ".join(f"{row.token!r} {row.probability:.2f}" for row in top.itertuples())
    notes.append(
        f"The prompt ends with {model.spell(encoded.ids[-6:])}. There the answers have a "
        f"probability mass of {mass:.3g}, and the top tokens are {shown}."
    )
    tokens = [str(model.spell(answer_ids)) for answer_ids in ids]
    return pd.DataFrame({"answer": answers, "tokens": tokens, "ids": [str(list(i)) for i in ids]})


class _SelfTest:
    """Small jobs on one model, each run with and without a shortcut."""

    def __init__(self, model: Model, image: ImageLike | None) -> None:
        self.model = model
        self.precision = model.anatomy.precision
        noise = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
        self.image = image or Image.fromarray(noise).resize((512, 384))
        self.vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(0))

    def prompts(self, *, with_image: bool = False) -> list[Prompt]:
        chat = self.model.has_chat_template
        if with_image and chat:
            return [Prompt(question, image=self.image) for question in _QUESTIONS]
        return [Prompt(f"{_CONTEXT} {question}", chat=chat) for question in _QUESTIONS]

    def rows(
        self, prompts: list[Prompt], layers: Sequence[int | None], at: slice | str
    ) -> list[Row]:
        """A row for each prompt and layer, steered at that layer. A layer of None is unedited."""
        rows = []
        for prompt in map(self.model.prompt_encoder.encode, prompts):
            for layer in layers:
                direction = Direction(Site("resid_post", layer or 0).name, self.vector)
                edits = [] if layer is None else [steer(direction, 0.3, at, relative=True)]
                placed = BoundEdits(self.model, edits, 1).place(prompt, 0, 8)
                rows.append(Row(prompt, (), placed, (), answer_positions(prompt, ())))
        return rows

    def replies(self, prompts: list[Prompt], layer: int | None, tokens: int) -> list[Row]:
        """Rows that each generate `tokens` tokens."""
        return [
            replace(row, decoding=Decoding(tokens)) for row in self.rows(prompts, [layer], "all")
        ]

    def plain_path_problems(self, notes: list[str]) -> list[str]:
        """Faults of the model's forward pass without shortcuts, for which there is no fallback."""
        model, engine = self.model, Engine(self.model, PLAIN)
        row, edited = self.rows(self.prompts()[:1], [None, model.n_layers - 1], "all")
        longer = [replace(row, reply=row.ids[start : start + 3]) for start in (-3, -6)]
        first, again, steered, one, other = engine.run([row, row, edited, *longer])
        problems, noise = [], self._noise()
        if excess_of(noise, row, first, again) > 1:
            problems.append("Two passes over one prompt differ: the model is not deterministic.")
        if excess_of(noise, longer[1], one, other) > 1:
            problems.append("Later tokens change earlier logits, so answers would see themselves.")
        if distance(first, steered, FP32).max() <= 1:
            problems.append("An edit of the last block does not reach the logits; see Parts.")
        if not self._logits_match_model(row, first):
            problems.append("The fp32 readout differs from the model's own logits; see Parts.")
        return problems + self._branch_sum_problems(engine, row) + self._encoder_problems(notes)

    def shortcuts(self, problems: list[str]) -> list[dict[str, str]]:
        model = self.model
        texts, depth = self.prompts(), model.n_layers
        layers = [None, *sorted({depth * part // 8 for part in range(8)} | {depth - 1})]
        image_prompts = self.prompts(with_image=model.sees_images)
        sweep = self.rows(texts[:1], layers, slice(-12, None))
        staggered = [
            row
            for start in (-9, -6, -3)
            for row in self.rows(texts[:1], layers, slice(start, None))
        ]
        staggered = self._with_attention(staggered)
        ragged = self._with_attention(self.rows(texts, [0], "last"))
        shared_prefix = self._with_attention(self.rows(image_prompts, [0], "last"))
        steered = [row for layer in layers for row in self.replies(texts[:1], layer, 4)]
        excluded = {Shortcut.DISTINCT}
        cached = {Shortcut.BATCH, Shortcut.PREFIX, Shortcut.KV_CACHE}
        jobs: list[tuple[Shortcut, str, set[Shortcut], list[Row]]] = [
            (Shortcut.BATCH, "4 ragged prompts", set(), ragged),
            (Shortcut.IMAGE, "2 questions, 1 image", set(), shared_prefix[:2]),
            (Shortcut.PREFIX, "4 prompts that begin alike", {Shortcut.IMAGE}, shared_prefix),
            (Shortcut.LAYERS, f"steering at {len(layers) - 1} layers", set(), sweep),
            (Shortcut.KV_CACHE, "a reply of 8 tokens", set(), self.replies(texts[:1], 0, 8)),
            (Shortcut.GAPS, "4 replies after one prefix", cached, self.replies(texts, None, 4)),
            (Shortcut.PACK, "steering from 3 tokens on", set(Shortcut) - excluded, staggered),
            (Shortcut.DISTINCT, "replies under steering", cached | {Shortcut.GAPS}, steered),
        ]
        entries = []
        for name, job, others, rows in jobs:
            entry = {"shortcut": name.value, "exact": "not used", "job": "", "speed-up": ""}
            if name in Engine(model).shortcuts:
                entry["job"] = job
                entry |= self._try_shortcut(name, frozenset(others - {name}), rows, problems)
            entries.append(entry)
        return entries

    def _with_attention(self, rows: list[Row]) -> list[Row]:
        """Add an edit of the last token's attention to each row, if the model has attention."""
        layers = self.model.anatomy.layers_with("attn_scores")[-1:]
        edits = [scale_attention(4.0, "last", slice(-6, -2), layers=layers)] if layers else []
        bound = BoundEdits(self.model, edits, 1)
        return [replace(row, edits=[*row.edits, *bound.place(row.prompt, 0, 0)]) for row in rows]

    def _encoder_problems(self, notes: list[str]) -> list[str]:
        """An edit of the image encoder must change the logits, with or without block reuse."""
        model = self.model
        if not model.n_vision_layers or not model.has_chat_template:
            return []
        prompt = model.prompt_encoder.encode(self.prompts(with_image=True)[0])
        middle = Site("vision.resid_post", (model.n_vision_layers - 1) // 2)
        edit = zero(middle.name, slice(0, None, 2))
        try:
            placed = BoundEdits(model, edit, 1).place(prompt, 0, 0)
        except CredmechError as refusal:
            notes.append(f"The image encoder's sites take hook functions only. {refusal}")
            return []
        rows = [Row(prompt, (), edits, (), answer_positions(prompt, ())) for edits in ([], placed)]
        unedited, edited = Engine(model).run(rows)
        (plain,) = Engine(model, PLAIN).run(rows[1:])
        if distance(unedited, edited, FP32).max() <= 1:
            return ["An edit of the image encoder does not reach the logits."]
        if excess_of(self._noise(), rows[1], edited, plain) > 1:
            return ["An edit of the image encoder gives another result when blocks are reused."]
        return []

    def _try_shortcut(
        self, name: Shortcut, others: Shortcuts, rows: list[Row], problems: list[str]
    ) -> dict[str, str]:
        # The planner would skip some shortcuts on jobs this small, so its cost model is overridden.
        overhead = 10**6 if name is Shortcut.BATCH else 0

        def timed(shortcuts: Shortcuts) -> tuple[list[RowOutcome], float]:
            engine = Engine(self.model, shortcuts)
            engine.budget = replace(engine.budget, overhead=overhead, least_saving=0)
            start = time.perf_counter()
            return engine.run(rows), time.perf_counter() - start

        with self.model.remember() if Shortcut.IMAGE in others else nullcontext():
            timed(others | {name})  # The engine's own check happens here.
            fast, fast_seconds = timed(others | {name})
            plain, plain_seconds = timed(others)
        if not any(name in outcome.shortcuts for outcome in fast):
            refused = Engine(self.model).checked.refused
            why = next((why for (shortcut, _), why in refused.items() if shortcut is name), None)
            return {"exact": f"no, so it is off: {why}" if why else "not used"}
        noise = self._noise()
        for row, a, b in zip(rows, fast, plain, strict=True):
            fast_part, plain_part = _until_divergence(a, b), _until_divergence(b, a)
            if excess_of(noise, as_read(row, plain_part), fast_part, plain_part) > 1:
                problems.append(f"The shortcut '{name}' passed its check, yet gave a wrong row.")
                return {"exact": "NO"}
        return {"exact": "yes", "speed-up": f"{plain_seconds / fast_seconds:.1f}x"}

    def _noise(self) -> Noise:
        engine = Engine(self.model, PLAIN)
        return Noise(lambda row: engine.run([row])[0], self.precision)

    def _differ(self, a: RowOutcome, b: RowOutcome, in_low_precision: float) -> bool:
        """Whether two values from one pass differ by more than their final rounding.

        `in_low_precision` is the limit on their `distance` in 16 bits.
        """
        limit = in_low_precision if self.precision.is_low else 1
        return bool(distance(a, b, self.precision).max() > limit)

    def _logits_match_model(self, row: Row, outcome: RowOutcome) -> bool:
        anatomy = self.model.anatomy
        ids = torch.tensor([row.ids], device=anatomy.device)
        with torch.no_grad(), evaluating(self.model.hf):
            logits = anatomy.forward({"input_ids": ids})[0]
        expected = RowOutcome(0, sample=sample(logits[0, -1:].float())[:, :-1].cpu())
        # In low precision the model's own logits are the rounded ones.
        return not self._differ(outcome, expected, in_low_precision=16)

    def _branch_sum_problems(self, engine: Engine, row: Row) -> list[str]:
        """Check that the modules that the user named in `Parts` add up to the residual stream."""
        model, at = self.model, range(1, len(row.ids))
        kinds = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
        sites = [Site(kind, layer) for layer in range(model.n_layers) for kind in kinds]
        taps = [Tap(site, at) for site in sites if model.anatomy.why_not(site) is None]
        (outcome,) = engine.run([replace(row, taps=taps)])
        value = {tap.site: rows for tap, rows in zip(taps, outcome.taps, strict=True)}
        named = [kind for kind in kinds[1:4] if getattr(model.anatomy.parts, kind)]
        for layer in range(model.n_layers if named else 0):
            pre, post = value[Site("resid_pre", layer)], value[Site("resid_post", layer)]
            attn, mid, mlp = (value.get(Site(kind, layer)) for kind in kinds[1:4])
            sums, streams = RowOutcome(0), RowOutcome(0)
            if attn is not None and mid is not None:
                sums.taps.append(pre + attn)
                streams.taps.append(mid)
            if attn is not None and mlp is not None and ("mlp_out" in named or mid is None):
                sums.taps.append(pre + attn + mlp)
                streams.taps.append(post)
            if self._differ(sums, streams, in_low_precision=4):
                parts = " and ".join(named)
                return [f"The named {parts} do not add up to the stream in block {layer}."]
        return []


def _until_divergence(a: RowOutcome, b: RowOutcome) -> RowOutcome:
    """Cut reply `a` after its first token that differs from `b`'s, as a near tie can cause."""
    if not len(a.value) or a.sample is None:
        return a
    steps = min(len(a.value), len(b.value))
    same = int((a.value[:steps] == b.value[:steps]).cumprod(0).sum())
    kept = min(same + 1, steps)
    return replace(a, value=a.value[:kept], sample=a.sample[:kept])


def _format_ranges(layers: list[int]) -> str:
    """Write [0, 1, 2, 5] as `0-2, 5`."""
    runs = np.split(layers, np.flatnonzero(np.diff(layers) != 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _format_table(table: pd.DataFrame) -> str:
    cells = [list(table.columns), *table.astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
