"""What a call asks of a GPU follows its passes, and not its rows."""

import pytest
import torch

import credmech as cm
from credmech.engine.run import deferred_head
from credmech.engine.run.forward import Forward
from tests.devices import pretend
from tests.devices.machines import MACHINES
from tests.devices.traffic import Traffic
from tests.support import TEXTS, close, direction, shared
from tests.tiny import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:transfer is undefined")

YES_NO = cm.LogitDiff("Yes", "No")
WORDS = [" Yes", " No", " the", " a", " of", " is", " and", " to"]
JOBS = {
    "score": lambda m, a, b: cm.score(m, a, YES_NO),
    "loss": lambda m, a, b: cm.token_loss(m, a),
    "cache": lambda m, a, b: cm.cache(m, a),
    "lens": lambda m, a, b: cm.logit_lens(m, a, YES_NO),
    "attention": lambda m, a, b: cm.attention(m, a),
    "layers": lambda m, a, b: cm.patch(m, a, b, cm.LogProb(" Paris is")),
    "positions": lambda m, a, b: cm.patch(m, a, b, YES_NO, "resid_pre", "each"),
    "heads": lambda m, a, b: cm.patch(m, a, b, YES_NO, "z", "all"),
    "some heads": lambda m, a, b: cm.patch(m, a, b, YES_NO, "z", "all", heads=[1]),
    "patterns": lambda m, a, b: cm.patch(m, a, b, YES_NO, "pattern"),
    "zeroing": lambda m, a, b: cm.knock_out(m, a, YES_NO, "z", to="zero"),
    "gates": lambda m, a, b: cm.score(m, a, YES_NO, gated(m)),
    "recording": lambda m, a, b: cm.replies(
        m, a, {0: gated(m)}, record={"d": direction(m, 3)}, max_new_tokens=2
    ),
    "passages": lambda m, a, b: cm.sweep_passages(m, a, YES_NO, [1, 2]),
    "direct": lambda m, a, b: cm.direct_effects(m, a, YES_NO),
}


def gated(model):
    probe = cm.Probe("blocks.1.hook_resid_post", direction(model, 1).vector)
    return cm.steer(direction(model, 2), 1.0, when=probe.above(0, latch=True))


def pairs(count):
    endings = [f"{WORDS[n % 8]}{WORDS[n // 8]} the of is" for n in range(count)]
    return [[cue + ending for ending in endings] for cue in (" Yes", " No")]


def traffic(call):
    call()
    with Traffic() as seen:
        call()
    return seen


@pytest.mark.parametrize(
    ("action", "waits", "queued"),
    [
        (lambda x: x.cpu(), 1, 0),
        (lambda x: bool(x[0]), 1, 0),
        (lambda x: x[[0, 1]], 1, 0),
        (lambda x: x[x > 0], 1, 0),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), 1, 0),
        (lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True), 0, 1),
        (lambda x: (x[:1] + 1).sum(), 0, 0),
    ],
)
def test_the_count_is_of_what_torch_waits_for(action, waits, queued):
    with pretend.cuda():
        x = torch.ones(2, device="cuda")
        seen = traffic(lambda: action(x))
    assert (seen.waits.total(), seen.queued.total()) == (waits, queued)


@pytest.mark.parametrize("job", JOBS)
def test_four_times_the_rows_in_the_same_passes_take_no_more_copies_or_operators(job, monkeypatch):
    model = MACHINES["one_gpu"].model("llama")
    # With passes this dear, the planner makes as few as it can for any number of rows.
    budget = cm.engine.plan.budget.Budget(4096, 2**20, 2**30, 10**9)
    monkeypatch.setattr(type(budget), "of", lambda *_: budget)
    with pretend.cuda():
        few, many = (traffic(lambda n=n: JOBS[job](model, *pairs(n))) for n in (2, 8))
    for kind in ("waits", "queued", "operators"):
        assert getattr(many, kind).total() <= 1.25 * getattr(few, kind).total(), kind


def test_a_donors_values_never_come_to_the_host():
    model, (donors, recipients) = MACHINES["one_gpu"].model("llama"), pairs(1)
    donors, recipients = donors[0] * 100, recipients[0] * 100
    with pretend.cuda():
        seen = traffic(lambda: cm.patch(model, donors, recipients, YES_NO, "resid_pre", "all"))
    assert sum(seen.fetched) < 4 * model.d_model * len(model.tokens(donors)) / 10


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("name", ["llama", "olmo3"])
def test_a_sampled_token_takes_no_more_waits_than_in_transformers(name, is_ragged):
    with pretend.cuda():
        model = cm.load(checkpoint(name))
        texts, edit = TEXTS if is_ragged else pairs(3)[0], cm.steer(direction(model, 1), 1.0)
        model.hf.generation_config.eos_token_id = None
        model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
        inputs = model.tokenizer(
            list(texts), padding=True, padding_side="left", return_tensors="pt"
        )
        inputs = inputs.to(model.device)
        ours, theirs = (
            [traffic(lambda n=n, run=run: run(n)) for n in (2, 6)]
            for run in (
                lambda n: cm.generate(model, texts, edit, max_new_tokens=n, seed=0),
                lambda n: model.hf.generate(**inputs, max_new_tokens=n),
            )
        )
    n_ours, n_theirs = (long.waits.total() - short.waits.total() for short, long in (ours, theirs))
    assert 4 <= n_ours <= n_theirs
    assert max(ours[1].fetched) < len(texts) * model.hf.config.vocab_size * 4


def test_a_batch_that_was_halved_stays_so_in_later_windows(monkeypatch):
    model, failures, call = shared("llama"), [], Forward.__call__
    texts = [f"{n} Yes" for n in range(64)]
    expected = cm.score(model, texts, YES_NO)

    def four_at_most(self, layout, *args, **options):
        if len(layout.segments) > 4:
            failures.append(len(layout.segments))
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(self, layout, *args, **options)

    monkeypatch.setattr(Forward, "__call__", four_at_most)
    monkeypatch.setattr("credmech.engine.jobs._WINDOW_ROWS", 16)
    close(cm.score(model, texts, YES_NO, batch_size=16), expected)
    assert len(failures) == 2


@pytest.mark.parametrize("readout", [YES_NO, cm.KL()])
def test_the_heads_own_passes_are_halved_too(readout, monkeypatch):
    model, unembed = shared("llama"), deferred_head.unembed
    expected = cm.logit_lens(model, TEXTS, readout).values

    def four_at_most(model, states, **options):
        if len(states) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return unembed(model, states, **options)

    monkeypatch.setattr(deferred_head, "unembed", four_at_most)
    close(cm.logit_lens(model, TEXTS, readout).values, expected)
