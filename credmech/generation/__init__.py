"""Let a model reply, with edits in force."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from credmech.arguments import as_real, as_seed, as_whole
from credmech.edits import Direction, Edit
from credmech.edits.monitor import Monitor, Watch
from credmech.edits.probe import Probe
from credmech.engine import (
    BoundEdits,
    Decoding,
    Engine,
    Job,
    Row,
    Work,
    bind_conditions,
    require_model,
)
from credmech.errors import CredmechError
from credmech.generation.result import Judge, Name, Replies
from credmech.model.core import Model
from credmech.model.reply import read_reply, stop_tokens
from credmech.model.text.encoded import Encoded
from credmech.prompts import Prompt, Prompts, Reply, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.prompts.prompt import without_spans
from credmech.sites import VISION
from credmech.store.digests import digest


def generate(
    model: Model,
    prompts: Prompts,
    edits: Edit | Iterable[Edit] = (),
    *,
    max_new_tokens: int = 24,
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> list[str]:
    """The reply to each prompt, without the prompt or its prefill. Keywords are as in `replies`.

    An edit at `"generated"` acts on the reply's tokens as the model reads them back, so it first
    affects the second token; `"all"` covers prompt and reply.
    """
    by_condition = replies(
        model,
        prompts,
        {0: edits},
        max_new_tokens=max_new_tokens,
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        reuse=reuse,
        batch_size=batch_size,
    )
    return [reply.text for reply in by_condition[0]]


def replies(
    model: Model,
    prompts: Prompts,
    conditions: Mapping[Name, Edit | Iterable[Edit]],
    *,
    record: Mapping[str, Monitor | Direction] | None = None,
    judge: Judge | None = None,
    groups: str | None = None,
    max_new_tokens: int = 24,
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Replies[Name]:
    """The reply to every prompt under every condition, given as `{name: edits}`.

    Decoding is greedy, whatever the checkpoint's generation config says. With a `seed` it samples
    at `temperature` (1 by default): from the whole distribution, or as in transformers from the
    `top_k` likeliest tokens, and of those from the fewest whose probabilities add up to `top_p`.

    Each prompt has its own stream of random numbers, which follows from the seed and its content:
    it is the same in every condition, batch and call. A prompt that is repeated in one call gets a
    further stream each time. `reuse=False` runs with no KV cache, so that a hook sees the whole
    sequence for each token.

    Args:
        record: Probes, SAE features or directions by name. Each reply's `recorded` has their values
            where its tokens were chosen, after any edits at that site. A direction's value is the
            component along its unit vector.
        judge: A function from a `Reply` to a number. The result then has `scores` and `means`. If
            it raises an error, the error's `replies` holds what was generated.
        groups: The label that the intervals of `means` are taken over.
    """
    require_model(model)
    prompt_list, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    if not (judge is None or callable(judge)):
        raise CredmechError(f"judge is a function from a Reply to a number, not {judge!r:.80}.")
    watches = _watches(record)
    max_new_tokens = as_whole(max_new_tokens, "max_new_tokens", 1)
    seed = None if seed is None else as_seed(seed)
    top_k = None if top_k is None else as_whole(top_k, "top_k", 0)
    top_p = None if top_p is None else as_real(top_p, "top_p", 0, 1)
    if temperature is None:
        temperature = 0.0 if seed is None else 1.0
    temperature = as_real(temperature, "temperature", 0)
    if temperature and seed is None:
        raise CredmechError("Sampling at a temperature above 0 needs a seed.")
    if not temperature and (top_k, top_p) != (None, None):
        raise CredmechError(
            "top_k and top_p are for sampling, which needs a seed and a temperature above 0."
        )
    bound = bind_conditions(model, conditions, len(prompt_list))
    recording = BoundEdits(model, [Edit.watching(watch, "last") for watch in watches.values()], 1)
    stops = stop_tokens(model)
    seeds = _seeds(prompt_list, seed or 0) if temperature else [0] * len(prompt_list)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[list[Reply]]:
        last, read_back = len(prompt.ids) - 1, max_new_tokens - 1
        model.prompt_encoder.require_fit(
            f"{prompt.label} with its reply", len(prompt.ids) + read_back
        )
        decoding = Decoding(max_new_tokens, stops, temperature, seeds[index], top_k or 0, top_p)
        chosen_at = range(prompt.n_given - 1, last + max_new_tokens)
        recorders = [replace(edit, positions=chosen_at) for edit in recording.place(prompt, 0, 0)]
        placed = [[*edits.place(prompt, index, read_back), *recorders] for edits in bound]
        rows = [Row(prompt, edits=edits, reads=[last], decoding=decoding) for edits in placed]
        by_condition, given = [], prompt_list[index]
        given = replace(given, generated=None) if given.generated else given
        for row, outcome in zip(rows, (yield rows), strict=True):
            reply = read_reply(model, prompt, outcome.value.tolist(), stops)
            values = dict(zip(row.recorders, outcome.taps, strict=True))
            n_tokens = len(reply.token_ids)
            recorded = {name: values[watch][:n_tokens] for name, watch in watches.items()}
            by_condition.append(replace(reply, prompt=given, recorded=recorded))
        return by_condition

    # Replies are slow enough that smaller windows keep the progress bar moving.
    by_prompt = Work(
        model, job, prompt_list, reuse, batch_size, rows_per_unit=4 * len(bound), to_reply=True
    ).run()
    by_condition = {
        name: [prompt_replies[place] for prompt_replies in by_prompt]
        for place, name in enumerate(conditions)
    }
    result = Replies(by_condition, labels, groups=groups)
    try:
        return result.judged(judge) if judge else result
    except Exception as error:
        vars(error)["replies"] = result
        error.add_note("The replies are in this error's .replies, for .judged(judge).")
        raise


def _watches(record: Mapping[str, Monitor | Direction] | None) -> dict[str, Watch]:
    if not isinstance(record, Mapping | None):
        raise CredmechError('record= takes a dict of names, such as {"lie": probe}.')
    watches: dict[str, Watch] = {}
    for name, monitor in (record or {}).items():
        if isinstance(monitor, Direction):
            monitor = Probe(monitor.site, monitor.unit, origin=monitor.origin)
        if not isinstance(monitor, Monitor):
            raise CredmechError(
                f"record[{name!r}] is a {type(monitor).__name__}. Give a Probe, such as one site's "
                "from fit_probe, a feature_probe(sae, feature) or a Direction."
            )
        monitor.require_one_value()
        if monitor.site.startswith(VISION):
            raise CredmechError(f"record[{name!r}] reads an image, and a reply's tokens are text.")
        watches[name] = Watch(monitor)
    return watches


def _seeds(prompts: list[Prompt], seed: int) -> list[int]:
    seen: Counter[str] = Counter()
    seeds = []
    for prompt in prompts:
        content = without_spans(prompt).digest
        seeds.append(int(digest([seed, content, seen[content]])[:15], 16))
        seen[content] += 1
    return seeds
