"""`record=` and `when=`, against transformers with torch hooks."""

from dataclasses import replace

import pytest
import torch
from sae_lens import TopKSAE, TopKSAEConfig

import credmech as cm
from credmech.engine.hooks.watches import Watches
from tests import reference
from tests.conversations import hooked
from tests.support import (
    TEXTS,
    close,
    direction,
    fresh,
    prompt,
    ragged,
    shared,
    spare_every_token,
    taking,
)
from tests.tiny import FAMILIES

CITIES, STEPS = cm.LogitDiff("Paris", "Parma"), 6
SITE = "blocks.1.hook_resid_post"


def probe_at(model, layer, seed=1):
    return cm.Probe(cm.Site("resid_post", layer).name, direction(model, layer, seed).unit)


def threshold_of(model, prompts, probe, share=0.5):
    """One that about this share of tokens exceed, in the widest gap between values nearby."""
    values = torch.cat(probe(cm.cache(model, prompts, probe.site, "all"))).sort().values
    middle = int((1 - share) * len(values))
    near = values[middle - 2 : middle + 3]
    place = near.diff().argmax()
    return float(near[place : place + 2].mean())


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("latch", [False, True])
def test_recorded_values_and_gated_replies_equal_generate_with_hooks(name, latch):
    model, plain = shared(name), reference.tiny(name)
    prompts, push = ragged(model), direction(model, 2)
    probes = {"low": probe_at(model, 0), "gate": probe_at(model, 1), "top": probe_at(model, 3, 2)}
    threshold = threshold_of(model, prompts, probes["gate"], 0.1 if latch else 0.5)
    gate = probes["gate"].above(threshold, latch=latch)
    conditions = {
        "none": [],
        "always": cm.steer(push, 9.0),
        "gated": cm.steer(push, 9.0, when=gate),
    }
    with taking(model, "batch", "kv_cache"):
        found = cm.replies(model, prompts, conditions, record=probes, max_new_tokens=STEPS)

    decisions = []
    for text, reply in zip(prompts, found["gated"], strict=True):
        by_hand, states = (
            hooked.Gate(probes["gate"].weight, threshold, latch),
            {0: [], 1: [], 3: []},
        )
        hooks = [(1, by_hand.read), (2, by_hand.adding(9 * push.unit))]
        hooks += [(layer, hooked.keeping(kept)) for layer, kept in states.items()]
        assert reply.token_ids == hooked.generate(plain, text, STEPS, hooks)
        chosen_at = slice(plain.length(text) - 1, plain.length(text) - 1 + len(reply.token_ids))
        for (key, probe), kept in zip(probes.items(), states.values(), strict=True):
            close(reply.recorded[key], torch.stack(kept)[chosen_at] @ probe.weight, 2e-4)
        decisions += by_hand.is_open(slice(None)).tolist()
    assert any(decisions) and not all(decisions)
    firsts = {key: torch.stack([r.recorded["top"][0] for r in found[key]]) for key in conditions}
    assert (firsts["gated"] - firsts["none"]).abs().max() > 1e-2


@pytest.mark.parametrize("way", ["no reuse", "one at a time", "a user's hook", "distinct"])
def test_a_latched_reply_is_the_same_however_it_is_run(way, monkeypatch):
    model = fresh("llama")
    prompts, probe = ragged(model), probe_at(model, 1)
    gate = probe.above(threshold_of(model, prompts, probe, 0.2), latch=True, at="cue")
    conditions = {n: cm.steer(direction(model, 2), n, "generated", when=gate) for n in (0, 4, 9)}

    def run(**options):
        record = {"top": probe_at(model, 3)}
        return cm.replies(model, prompts, conditions, record=record, max_new_tokens=5, **options)

    with taking(model, "prefix"):
        expected = run()
    if way == "distinct":
        spare_every_token(monkeypatch)
    hooks = [(SITE, lambda h, hook: None)] if way == "a user's hook" else []
    with model.hooks(hooks):
        found = run(reuse=way != "no reuse", batch_size=1 if way == "one at a time" else None)
    assert expected[0] != expected[9]
    for key in conditions:
        assert found[key] == expected[key]
        for a, b in zip(found[key], expected[key], strict=True):
            close(a.recorded["top"], b.recorded["top"])


def test_a_gate_that_latched_in_a_shared_prefix_stays_open_only_where_it_fired():
    model, plain = shared("llama"), reference.tiny("llama")
    prompts = [cm.Prompt(f"{TEXTS[n]} {TEXTS[1]} Go {k}.") for n in (0, 2) for k in "12"]
    probe, push, watched = probe_at(model, 1), direction(model, 2), slice(26, 34)
    peaks = [float(v.max()) for v in probe(cm.cache(model, prompts, SITE, watched))]
    threshold = (peaks[0] + peaks[2]) / 2
    gate = probe.above(threshold, latch=True, at=watched)
    conditions = {n: cm.steer(push, n, "last", when=gate) for n in (3.0, 6.0, 9.0)}
    with taking(model, "prefix"):
        scores = cm.sweep(model, prompts, cm.LogProb("P"), conditions)
    for strength in conditions:
        hooks = [("resid_post", 2, reference.adding(strength * push.unit, -1))]
        pairs = zip(prompts, peaks, strict=True)
        close(scores[strength], [plain.log_prob(p, "P", hooks * (v > threshold)) for p, v in pairs])


def gated_margin(plain, text, probe, threshold, latch, layer, change):
    """The score with `change(h, is_open)` at a layer's output."""

    def hooks(_):
        gate = hooked.Gate(probe.weight, threshold, latch)
        return [
            ("resid_post", 1, lambda h: gate.read(h, torch.arange(len(h)))),
            ("resid_post", layer, lambda h: change(h, gate.is_open(torch.arange(len(h))))),
        ]

    return plain.margin(text, "Paris", "Parma", hooks)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("latch", [False, True])
def test_gated_scores_equal_hooks_at_the_probes_own_site_and_above(name, latch):
    model, plain = shared(name), reference.tiny(name)
    prompts, probe = ragged(model), probe_at(model, 1)
    threshold = threshold_of(model, prompts, probe, 0.1 if latch else 0.5)
    gate = probe.above(threshold, latch=latch)
    conditions = {n: cm.steer(direction(model, n), 5.0, when=gate) for n in (1, 2, 3)}
    scores = cm.sweep(model, prompts, CITIES, {"none": []} | conditions)
    for layer in conditions:

        def add(h, is_open, layer=layer):
            h[is_open] += 5 * direction(model, layer).unit

        expected = [gated_margin(plain, p, probe, threshold, latch, layer, add) for p in prompts]
        close(scores[layer], expected, 3e-4)


def test_a_latch_in_the_last_layer_sees_tokens_whose_logits_are_not_read(monkeypatch):
    spare_every_token(monkeypatch)
    model = shared("llama")
    prompts, probe = ragged(model), probe_at(model, 3)
    peaks = torch.stack([v.max() for v in probe(cm.cache(model, prompts, probe.site, "cue"))])
    gate = probe.above(float(peaks.min()) - 1e-3, latch=True, at="cue")
    push, readout = direction(model, 3), cm.LogProb("P")
    gated = cm.score(model, prompts, readout, cm.steer(push, 5.0, "last", when=gate))
    close(gated, cm.score(model, prompts, readout, cm.steer(push, 5.0, "last")))


def every_edit(model, when):
    sae = TopKSAE(TopKSAEConfig(d_in=model.d_model, d_sae=8, k=8))
    sae = cm.bind_sae(sae, model, "blocks.2.hook_resid_post")
    d, mean = direction(model, 2), direction(model, 2, 3).vector
    return {
        "steer": cm.steer(d, 5.0, when=when),
        "ablate": cm.ablate(d, layers=[2, 3], when=when),
        "displace": cm.displace(direction(model, 2, 4), cm.ablate(d, when=when)),
        "interpolate": cm.interpolate(d.site, mean, 0.5, when=when),
        "replace": cm.replace(d.site, mean, when=when),
        "zero": cm.zero("z", layers=2, heads=1, when=when),
        "result": cm.zero("result", layers=2, heads=1, when=when),
        "noise": cm.add_noise(d.site, 1.0, when=when),
        "transform": cm.transform(d.site, torch.cos, when=when),
        "block": cm.block_attention("all", "cue", layers=[2, 3], when=when),
        "scale": cm.scale_attention(3.0, "all", "cue", layers=2, when=when),
        "splice": cm.splice(sae, "all", when=when),
        "clamp": cm.clamp(sae, {1: 9.0}, "all", when=when),
    }


def test_any_edit_acts_at_just_the_tokens_where_its_probe_fires():

    model = shared("llama")
    text, probe, readout = prompt(model, TEXTS[0]), probe_at(model, 1), cm.KL(at="all")
    threshold = threshold_of(model, text, probe)
    values = reference.tiny("llama").activations(text, "resid_post", 1) @ probe.weight
    for gate, fires in [
        (probe.above(threshold), values > threshold),
        (probe.below(threshold), values < threshold),
    ]:
        edits = every_edit(model, gate)
        at_indices = {k: replace(e, at=fires.nonzero()[:, 0], when=None) for k, e in edits.items()}
        gated, expected = (cm.sweep(model, text, readout, c) for c in (edits, at_indices))
        always = cm.sweep(
            model, text, readout, {k: replace(e, when=None) for k, e in edits.items()}
        )
        for key in edits:
            assert 0 < gated[key] != always[key], key
            if key != "noise":  # Its draws go by the edit's own positions.
                close(gated[key], expected[key], 1e-5)
        site = edits["noise"].site
        noisy, clean = (
            cm.cache(model, text, site, "all", edits=e)[site][0] for e in (edits["noise"], ())
        )
        assert torch.equal((noisy - clean).norm(dim=1) > 1e-3, fires)


def test_gated_ablations_remove_the_span_of_those_that_fire():
    model, plain = shared("llama"), reference.tiny("llama")
    text, probes = prompt(model, TEXTS[0]), [probe_at(model, 1, seed) for seed in (1, 2)]
    limits = [threshold_of(model, text, probe) for probe in probes]
    base = direction(model, 2).unit
    vectors = [base + 0.1 * direction(model, 2, seed).unit for seed in (5, 6, 7)]
    gates = [None, *(probe.above(limit) for probe, limit in zip(probes, limits, strict=True))]
    site = "blocks.2.hook_resid_post"
    edits = [cm.ablate(cm.Direction(site, v), when=g) for v, g in zip(vectors, gates, strict=True)]

    expected, read = (plain.activations(text, "resid_post", layer) for layer in (2, 1))
    for h, seen in zip(expected, read, strict=True):
        fires = [True, *(seen @ p.weight > limit for p, limit in zip(probes, limits, strict=True))]
        basis = torch.linalg.qr(torch.stack(vectors)[torch.tensor(fires)].T).Q
        h -= basis @ (basis.T @ h)
    close(cm.cache(model, text, site, "all", edits=edits)[site][0], expected)


def test_edits_with_one_gate_all_act_though_the_first_removes_what_the_probe_reads():
    model = shared("llama")
    text, probe = prompt(model, TEXTS[0]), probe_at(model, 1)
    threshold, push = threshold_of(model, text, probe), direction(model, 1, 7)
    edits = [
        cm.ablate(probe.direction, to=-99 * probe.weight, when=probe.above(threshold)),
        cm.steer(push, 5.0, when=probe.above(threshold)),
    ]
    expected = reference.tiny("llama").activations(text, "resid_post", 1)
    values = expected @ probe.weight
    change = (-99 - values)[:, None] * probe.weight + 5 * push.unit
    expected += change * (values > threshold)[:, None]
    close(cm.cache(model, text, SITE, "all", edits=edits)[SITE][0], expected)


def test_a_gate_reads_what_a_patch_wrote():
    model = shared("llama")
    probe, push, readout = probe_at(model, 1), direction(model, 2), cm.LogProb("P")
    texts = ["Is it a?", "Is it b!"]
    values = probe(cm.cache(model, texts, SITE))
    recipient, donor = (texts[index] for index in values.argsort())
    edit = cm.steer(push, 9.0, "last", when=probe.above(float(values.mean())))
    patched = cm.patch(model, donor, recipient, readout, layers=1, edits=edit).patched
    always = cm.patch(model, donor, recipient, readout, layers=1, edits=cm.steer(push, 9.0, "last"))
    close(patched, always.patched)


def test_an_sae_feature_and_a_direction_are_recorded_and_gate():
    model, plain = shared("llama"), reference.tiny("llama")
    torch.manual_seed(0)
    sae = cm.bind_sae(TopKSAE(TopKSAEConfig(d_in=model.d_model, d_sae=8, k=4)), model, SITE)
    text, push, states, top = prompt(model, TEXTS[0]), direction(model, 2), [], []
    codes = sae.encode(plain.activations(text, "resid_post", 1))
    index = int(((codes > 0).float().mean(0) - 0.5).abs().argmin())
    feature = cm.feature_probe(sae, index)

    def add(h, positions):
        h[sae.encode(torch.stack(states)[positions])[:, index] > 0] += 9 * push.unit

    hooks = [(1, hooked.keeping(states)), (2, add), (2, hooked.keeping(top))]
    expected = hooked.generate(plain, text, STEPS, hooks)
    edit, record = cm.steer(push, 9.0, when=feature.above(0)), {"f": feature, "d": push}
    (reply,) = cm.replies(model, text, {0: edit}, record=record, max_new_tokens=STEPS)[0]
    assert reply.token_ids == expected
    close(reply.recorded["f"], sae.encode(torch.stack(states[-STEPS:]))[:, index].detach())
    close(reply.recorded["d"], torch.stack(top[-STEPS:]) @ push.unit)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "olmo3"])
def test_in_bf16_gates_keep_their_shortcuts_and_one_that_never_opens_has_no_effect(name):
    model = fresh(name, dtype="bfloat16")
    prompts, probe, push = ragged(model), probe_at(model, 1), direction(model, 2)
    median = float(torch.cat(probe(cm.cache(model, prompts, SITE, "all"))).median())
    conditions = {
        "none": [],
        "never": cm.steer(push, 50.0, when=probe.above(1e9)),
        "half": cm.steer(push, 50.0, when=probe.above(median)),
    }
    with taking(model, "batch", "prefix", "kv_cache"):
        scores = cm.sweep(model, prompts, CITIES, conditions)
        cm.replies(model, prompts, conditions, record={"p": probe}, max_new_tokens=STEPS)
    assert torch.equal(scores["none"], scores["never"])
    assert not torch.equal(scores["none"], scores["half"])


@pytest.mark.falls_back
def test_a_shortcut_that_loses_a_gate_is_caught(monkeypatch):
    model = fresh("llama")
    prompts, probe = ragged(model), probe_at(model, 1)
    edit = cm.steer(direction(model, 2), 9.0, when=probe.above(threshold_of(model, prompts, probe)))
    expected, is_open = cm.score(model, prompts, CITIES, edit, reuse=False), Watches._is_open

    def shifted_in_batches(self, *arguments):
        return is_open(self, *arguments).roll(int(len(self.layout.segments) > 1))

    monkeypatch.setattr(Watches, "_is_open", shifted_in_batches)
    close(cm.score(model, prompts, CITIES, edit), expected)


def test_a_probe_in_the_image_encoder_gates_its_patches():
    model, site = shared("smolvlm"), "vision.blocks.0.hook_resid_post"
    page = ragged(model)[0]
    states = cm.cache(model, page, site, "image")[site][0]
    probe = cm.Probe(site, torch.ones(states.shape[1]))
    threshold = float(probe(states).mean())
    gated = cm.score(model, page, CITIES, cm.zero(site, "image", when=probe.above(threshold)))
    patches = torch.tensor(model.positions(page, "image", site))[probe(states) > threshold]
    close(gated, cm.score(model, page, CITIES, cm.zero(site, patches)))
    with pytest.raises(cm.CredmechError, match="patches are not the decoder's tokens"):
        cm.score(model, page, CITIES, cm.zero(SITE, when=probe.above(0)))


def test_a_gate_on_tools_results_stays_shut_in_a_chat_without_any():
    model, question = shared("llama"), {"role": "user", "content": "Why?"}
    chats = [cm.Prompt([question]), cm.Prompt([question, {"role": "tool", "content": "So."}])]
    gate = probe_at(model, 1).above(-1e9, latch=True, at=cm.Turn("tool"))
    edit = cm.steer(direction(model, 2), 9.0, "last")
    always = cm.score(model, chats, cm.KL(), edit)
    close(cm.score(model, chats, cm.KL(), replace(edit, when=gate)), always * torch.tensor([0, 1]))


def test_gates_are_values():
    model = shared("llama")
    probe, d = probe_at(model, 1), direction(model, 2)
    gates = [None, probe.above(0), probe.below(0), probe.above(1), probe.above(0, latch=True)]
    gates += [probe.above(0, latch=True, at="cue"), probe_at(model, 1, 2).above(0)]
    assert len({cm.steer(d, 1.0, when=gate) for gate in gates}) == len(gates)
    assert cm.steer(d, 1.0, when=probe_at(model, 1).above(0)) == cm.steer(d, 1.0, when=gates[1])
    assert f"when=Probe('{SITE}').above(0, latch=True)" in repr(cm.steer(d, 1.0, when=gates[4]))


def test_what_cannot_gate_or_be_recorded_is_refused():
    model = shared("llama")
    probe, d = probe_at(model, 2), direction(model, 1)
    foreign = cm.Probe(SITE, d.vector, origin=shared("olmo2").origin)
    three = cm.Probe(SITE, torch.ones(3, model.d_model), torch.zeros(3), classes=list("abc"))
    calls = {
        "comes after the edit": lambda: cm.score(
            model, "a", CITIES, cm.steer(d, 1, when=probe.above(0))
        ),
        "when= takes a gate": lambda: cm.steer(d, 1, when=probe),
        "another model": lambda: cm.replies(model, "a", {0: []}, record={"p": foreign}),
        "of width 3": lambda: cm.replies(
            model, "a", {0: []}, record={"p": cm.Probe(SITE, [1, 2, 3])}
        ),
        "Choose one with .of": lambda: three.above(0.5),
        "needs latch=True": lambda: probe.above(0, at="cue"),
        "chosen= is one of": lambda: cm.Probe(SITE, d.vector, classes=("a", "b"), chosen="a"),
        "never crosses 50": lambda: three.of("a").above(50),
        "takes a dict": lambda: cm.replies(model, "a", {0: []}, record=probe),
        "is a function": lambda: cm.replies(model, "a", {0: []}, record={"p": lambda h: h}),
    }
    for message, call in calls.items():
        with pytest.raises(cm.CredmechError, match=message):
            call()
