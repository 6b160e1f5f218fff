"""Let a model reply, with edits in force."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from credmech.edits import Edit
from credmech.engine import Engine, Row, check_edits, place, windows
from credmech.engine.decode import Decoding
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.reply import Reply, read_reply, stop_tokens
from credmech.prompts import Prompts, as_prompts

Label = TypeVar("Label")


def generate(
    model: Model, prompts: Prompts, edits: Edit | Iterable[Edit] = (), **options: Any
) -> list[str]:
    """The reply to each prompt, without the prompt or its prefill. The options are `replies`'s.

    An edit at `"generated"` acts on the reply's tokens as the model reads them back, so it first
    affects the second token; `"all"` covers prompt and reply.
    """
    return [reply.text for reply in replies(model, prompts, {0: edits}, **options)[0]]


def replies(
    model: Model,
    prompts: Prompts,
    conditions: Mapping[Label, Edit | Iterable[Edit]],
    *,
    max_new_tokens: int = 24,
    seed: int | None = None,
    temperature: float | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> dict[Label, list[Reply]]:
    """The reply to every prompt under every condition, given as `{label: edits}`.

    Decoding is greedy, whatever the checkpoint's generation config says. With a `seed` it samples
    from the whole distribution at `temperature` (1 by default). Each prompt has its own stream of
    random numbers, the same in every condition and for any batch size. `reuse=False` runs with no
    KV cache.
    """
    engine = Engine(model, reuse, batch_size)
    given = as_prompts(prompts)
    if max_new_tokens < 1:
        raise CredmechError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    if temperature is None:
        temperature = 0.0 if seed is None else 1.0
    if not temperature >= 0 or (temperature and (seed is None or seed < 0)):
        raise CredmechError("Sampling needs a seed of 0 or more, and a temperature above 0.")
    checked = {label: check_edits(model, edits, len(given)) for label, edits in conditions.items()}
    stops = stop_tokens(model)
    found: dict[tuple[Label, int], Reply] = {}
    # Replies are slow enough that smaller windows keep the progress bar moving.
    for window in windows(model, [[prompt] for prompt in given], rows=4 * len(checked)):
        rows, cells, seeds = [], [], []
        for index, (prompt,) in window:
            length = len(prompt.ids) + max_new_tokens - 1
            model.encoder.require_fit(f"{prompt.label} with its reply", length)
            for label, edits in checked.items():
                rows.append(Row(prompt, (), place(edits, prompt, index, max_new_tokens - 1)))
                cells.append((label, index))
                seeds.append(int(np.random.SeedSequence([seed or 0, index]).generate_state(1)[0]))
        decoding = Decoding(max_new_tokens, stops, temperature, seeds if temperature else ())
        for cell, row, outcome in zip(cells, rows, engine.generate(rows, decoding), strict=True):
            found[cell] = read_reply(model, row.prompt, outcome.value.tolist(), stops)
    return {label: [found[label, index] for index in range(len(given))] for label in checked}
