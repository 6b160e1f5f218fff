"""Patching, KL and directions between two models equal plain hooks on two copies."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from sae_lens import TopKSAE, TopKSAEConfig

import credmech as cm
from credmech.store.runs.engine_cache import current_cache
from tests.comparing.models import adapted, fine_tuned, with_lora
from tests.recipes import run_recipe
from tests.reference import adding, picture, tiny
from tests.support import NOTE, close, counting, direction, fresh, shared

A, B, YES = " Yes the No a", " Yes the Yes the", cm.LogitDiff(" Yes", " No")
LATE = r".*layers\.[23]\.mlp\.down_proj"


def by_hooks(name, twin, donor, recipient, kind, layer, at, a=" Yes", b=" No"):
    def hooks(more):
        value = twin.activations(donor, kind, layer, more)

        def write(h):
            h[at] = value[at]

        return [(kind, layer, write)]

    return tiny(name).margin(recipient, a, b, hooks)


def plain_kl(first, second, prompt, other_prompt=None):
    p = first.logits(first.inputs(prompt)).double().log_softmax(-1)
    q = second.logits(second.inputs(other_prompt or prompt)).double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).float()


@pytest.mark.parametrize("models", [lambda: fine_tuned("llama"), lambda: adapted("llama", LATE)])
@pytest.mark.parametrize("kind", ["resid_post", "mlp_out"])
def test_donors_run_on_the_donor_model(models, kind):
    base, tuned, twin = models()
    answers = " Paris is large", " Parma was not"
    result = cm.patch(base, [A, B], [A, A], cm.LogitDiff(*answers), kind, "all", donor_model=tuned)
    for pair, donor in enumerate([A, B]):
        close(result.donor[pair], twin.margin(donor, *answers))
        close(result.recipient[pair], tiny("llama").margin(A, *answers))
        cells = [
            by_hooks("llama", twin, donor, A, kind, n, slice(None), *answers) for n in range(4)
        ]
        close(result.patched[pair], cells)


def test_a_common_prefix_is_patched_between_models():
    base, tuned, twin = fine_tuned("gpt2")
    result = cm.patch(base, A, A, YES, at="each", layers=1, donor_model=tuned)
    positions = result.axes["position"]
    close(
        result.patched[0, 0], [by_hooks("gpt2", twin, A, A, "resid_post", 1, p) for p in positions]
    )
    assert result.effect[0, 0] != 0


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_nothing_is_patched_below_the_first_adapter(method):
    base, tuned, _ = adapted("llama", LATE)
    options = {"site": "z", "at": "all", "donor_model": tuned, "method": method}
    result = cm.patch(base, A, A, YES, **options)
    assert not result.effect[:2].any()
    close(result.patched, cm.patch(base, A, A, YES, reuse=False, **options).patched)
    with counting(base.anatomy.blocks[3].mlp.up_proj) as sizes:
        cm.patch(base, A, A, YES, layers=[0, 1], **options)
    assert sum(sizes) <= 2 * len(base.tokens(A))


@pytest.mark.parametrize("targets", [".*embed_tokens", ".*vision.*fc2", ".*text_model.*down_proj"])
def test_adapters_before_the_decoder_change_its_first_input(targets):
    base, tuned, twin = adapted("smolvlm", targets)
    page, answers = cm.Prompt("Is it?", picture(0)), ("Yes", "No")
    call = base, page, page, cm.LogitDiff(*answers)
    there, back = cm.patch_both(*call, "resid_pre", "all", layers=0, donor_model=tuned)
    close(there.donor[0], twin.margin(page, *answers))
    expected = by_hooks("smolvlm", twin, page, page, "resid_pre", 0, slice(None), *answers)
    close(there.patched[0, 0], expected)
    close(back.donor, there.recipient)
    close(back.recipient, there.donor)
    regions = cm.patch_image(*call, "vision.resid_post", grid=(1, 1), donor_model=tuned)
    assert bool(regions.effect.any()) == ("vision" in targets)


def test_a_donors_kl_is_from_the_recipients_model():
    base, tuned, twin = adapted("llama", LATE)
    result = cm.patch(base, [A, B], [A, A], cm.KL(), donor_model=tuned)
    close(result.donor, [plain_kl(tiny("llama"), twin, A, donor)[-1] for donor in (A, B)])
    close(result.patched[:, -1], result.donor)


@pytest.mark.parametrize(
    "models", [lambda: fine_tuned("llama"), lambda: adapted("llama", "lm_head")]
)
@pytest.mark.parametrize("reuse", [True, False])
def test_kl_between_models(models, reuse, monkeypatch):
    monkeypatch.setattr("credmech.engine.relatives.divergence._CHUNK_BYTES", 0)
    base, tuned, twin = models()
    frame = pd.DataFrame({"prompt": [A, NOTE * 3, B], "topic": list("xyx")})
    expected = [plain_kl(tiny("llama"), twin, text) for text in frame["prompt"]]
    close(cm.kl_between(base, tuned, frame, reuse=reuse)["kl"], [kl[-1] for kl in expected])
    scores = cm.kl_between(base, tuned, frame, "all", groups="topic", reuse=reuse)
    close(scores["kl"], [kl.mean() for kl in expected])
    assert scores.plot().data
    assert not cm.kl_between(base, base, frame, "all")["kl"].any()


def test_a_donor_model_in_low_precision_gives_a_noise_floor():
    base, rounded = shared("llama"), fresh("llama", dtype="bfloat16")
    with pytest.warns(UserWarning, match="noise floor"):
        cm.patch(base, A, A, YES, donor_model=rounded)
    assert cm.kl_between(base, rounded, [A, NOTE * 3], "all").noise_floor > 0
    assert cm.patch(rounded, A, B, cm.KL(), donor_model=base).noise_floor > 0


def test_the_base_shares_weights_and_leaves_the_adapters_on():
    base, tuned, twin = adapted("llama", LATE)
    learns = [weight.requires_grad for weight in tuned.hf.parameters()]
    assert base.hf is tuned.hf
    assert base.describe()["adapters"]["active"] == []
    assert base.details() != tuned.details()
    close(base(A)[0], tiny("llama").logits(tiny("llama").inputs(A)))
    with ThreadPoolExecutor(2) as pool:
        orders = [(base, tuned), (tuned, base)] * 2
        scores = list(pool.map(lambda models: cm.kl_between(*models, A)["kl"][0], orders))
    kls = plain_kl(tiny("llama"), twin, A)[-1], plain_kl(twin, tiny("llama"), A)[-1]
    close(torch.stack(scores), [*kls, *kls])
    close(cm.score(tuned, A, YES)[0], twin.margin(A, " Yes", " No"))
    assert learns == [weight.requires_grad for weight in tuned.hf.parameters()]


def test_saved_outcomes_are_kept_apart_by_model():
    class ByKey(dict):
        max_bytes, next_result, add = 2**30, dict.get, dict.__setitem__

    base, tuned, _ = adapted("llama", LATE)
    orders = [(base, tuned), (tuned, base)]
    expected = [cm.patch(model, A, A, YES, donor_model=other).patched for model, other in orders]
    token = current_cache.set(ByKey())
    try:
        for (model, other), patched in zip(orders * 2, expected * 2, strict=True):
            close(cm.patch(model, A, A, YES, donor_model=other).patched, patched)
    finally:
        current_cache.reset(token)


def test_a_base_whose_weights_have_changed_is_refused():
    processor = shared("llama").processor
    with pytest.raises(cm.CredmechError, match="no PEFT adapter"):
        cm.without_adapters(shared("llama"))
    pissa = with_lora("llama", target_modules=LATE, init_lora_weights="pissa")
    with pytest.raises(cm.CredmechError, match="pissa"):
        cm.without_adapters(cm.wrap(pissa, processor))
    base = cm.without_adapters(cm.wrap(with_lora("llama", target_modules=LATE), processor))
    base.hf.merge_adapter()
    with pytest.raises(cm.CredmechError, match="merged"):
        cm.score(base, A, YES)


def test_models_that_read_or_hold_other_things_are_refused():
    model = shared("llama")
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.chat_template = "Hello" + tokenizer.chat_template
    for call in (cm.kl_between, cm.diff_of_models):
        with pytest.raises(cm.CredmechError, match="tokenize prompt 0 .* differently"):
            call(model, cm.wrap(model.hf, tokenizer), cm.Prompt(A))
    with pytest.raises(cm.CredmechError, match="differ in depth"):
        cm.patch(model, A, A, YES, layers=0, donor_model=fresh("llama", num_hidden_layers=2))
    with pytest.raises(cm.CredmechError, match="second model"):
        cm.patch(model, A, A, YES, donor_model=model.hf)
    brighter = fresh("smolvlm", processor_kwargs={"image_mean": [0.1] * 3})
    with pytest.raises(cm.CredmechError, match="image_mean"):
        cm.kl_between(shared("smolvlm"), brighter, cm.Prompt(A, picture(0)))


def test_the_difference_of_models_is_a_direction_of_the_first():
    base, tuned, twin = fine_tuned("llama")
    (d,) = cm.diff_of_models(tuned, base, [A, B], "mlp_out", layers=2).values()
    ours, theirs = (
        torch.stack([source.activations(text, "mlp_out", 2)[-1] for text in (A, B)]).mean(0)
        for source in (twin, tiny("llama"))
    )
    close(d.vector, ours - theirs)
    assert d.origin == tuned.origin
    with pytest.raises(cm.CredmechError, match="cm.rebind"):
        cm.score(base, A, YES, cm.steer(d, 1.0))


def test_rebind_copies_and_checks():
    base, tuned, _ = fine_tuned("llama")
    d = cm.rebind(direction(base, 1), base)
    probe = cm.Probe(d.site, d.vector, origin=base.origin)
    sae = cm.bind_sae(TopKSAE(TopKSAEConfig(d_in=base.d_model, d_sae=8, k=2)), base, d.site)
    gated = cm.steer(d, 2.0, when=cm.feature_probe(sae, 0).above(-1))
    moved = cm.rebind({"values": [d, probe, sae], "edit": gated}, tuned)

    def edits(d, probe, sae):
        return [cm.steer(d, 2.0), cm.zero(d.site, when=probe.above(0)), cm.splice(sae, "last")]

    for old, new in zip(
        [*edits(d, probe, sae), gated], [*edits(*moved["values"]), moved["edit"]], strict=True
    ):
        assert old == new
        cm.score(tuned, A, YES, new)
        with pytest.raises(cm.CredmechError, match="another model"):
            cm.score(tuned, A, YES, old)
    narrow = cm.Direction("blocks.1.mlp.hook_post", torch.ones(3))
    for value, said in [
        (narrow, "width 3"),
        (cm.steer(narrow, 1.0), "width 3"),
        (cm.ablate(narrow, layers="all"), "width 3"),
        (direction(base, 9), "no site"),
        (d.vector, "not a Tensor"),
    ]:
        with pytest.raises(cm.CredmechError, match=said):
            cm.rebind(value, tuned)


def test_patching_names_the_layers_of_a_planted_lora(tmp_path):
    recipe = run_recipe("examples/planted_lora", SEEDS="[0]", OUT=f"Path({str(tmp_path)!r})")
    (row,) = recipe["rows"]
    assert row["by_patching"] == row["by_both_directions"] == row["planted"]


@pytest.mark.parametrize("site", ["embed", "q", "pattern", "result", "post"])
def test_the_base_is_the_plain_model_at_any_site(site):
    base, tuned, twin = adapted("llama", "all-linear")
    apart = cm.wrap(twin.hf, twin.processor)
    options = {"layers": 1, "method": "gradient" if site == "post" else "exact"}
    expected = cm.patch(shared("llama"), A, A, YES, site, "all", donor_model=apart, **options)
    result = cm.patch(base, A, A, YES, site, "all", donor_model=tuned, **options)
    close(result.patched, expected.patched)
    close(result.donor[0], twin.margin(A, " Yes", " No"))


def test_a_donor_models_hooks_and_a_recipients_edits_stay_on_their_sides():
    base, tuned, twin = fine_tuned("gpt2")
    d, text = direction(base, 1), NOTE * 3
    with tuned.hooks([(d.site, lambda h, hook: h + d.vector)]):
        hooked = cm.patch(base, text, text, YES, layers=3, donor_model=tuned)
        kl = cm.kl_between(base, tuned, text, "all")["kl"][0]
    hooks = [("resid_post", 1, adding(d.vector))]
    close(hooked.donor[0], twin.margin(text, " Yes", " No", hooks))
    close(hooked.recipient[0], tiny("gpt2").margin(text, " Yes", " No"))
    p = tiny("gpt2").logits(twin.inputs(text)).log_softmax(-1)
    q = twin.logits(twin.inputs(text), hooks).log_softmax(-1)
    close(kl, (p.exp() * (p - q)).sum(-1).mean())

    base, tuned, _ = adapted("llama", LATE)
    edit = cm.steer(direction(base, 0), 5.0, "all")
    restored = cm.patch(base, A, A, YES, at="all", layers=1, edits=edit, donor_model=tuned)
    close(restored.patched[0, 0], tiny("llama").margin(A, " Yes", " No"))
