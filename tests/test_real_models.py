"""Real weights, against plain transformers with torch hooks."""

import runpy
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import credmech as cm
from tests import reference
from tests.recipes import run_recipe
from tests.reference import picture, removing
from tests.support import NOTE, TEXTS, close, prompt, taking

CHAT, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
ASK = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."


pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("loads_shared")]


@pytest.fixture(scope="module")
def both():
    """Our model, and plain transformers with its own copy of the weights."""

    @cache
    def load(name):
        one_tile = {"processor_kwargs": {"do_image_splitting": False}} if name == VLM else {}
        return cm.load(name, device="cpu", **one_tile), reference.real(name)

    yield load
    load.cache_clear()


def test_smolvlm(both):
    model, plain = both(VLM)
    assert len(model.describe()["revision"]) == 40
    donor, recipient = (cm.Prompt(ASK, picture(seed, (1024, 768))) for seed in (0, 1))
    readout = cm.LogitDiff("Yes", "No")
    with model.remember(), taking(model, "image", "prefix", "batch"):
        table = cm.measure(model, [donor, recipient], readout)
        acts = cm.cache(model, [donor], layers=[19])
        result = cm.patch(model, donor, recipient, readout)
    (yes,), (no,), states = plain.ids(" Yes"), plain.ids(" No"), []
    own = plain.logits(
        plain.inputs(donor), [("resid_post", 19, lambda h: states.append(h[-1].clone()))]
    )
    patched = plain.logits(
        plain.inputs(recipient), [("resid_post", 19, lambda h: h[-1].copy_(states[0]))]
    )
    assert table["score"][0] == pytest.approx(float(own[-1, yes] - own[-1, no]), abs=1e-3)
    mass = own[-1].softmax(-1)[[yes, no]].sum()
    assert table["mass"][0] == pytest.approx(float(mass), rel=1e-3)
    close(acts["resid_post", 19][0], states[0], 1e-3)
    close(result.patched[0, 19], patched[-1, yes] - patched[-1, no], 1e-3)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", GPT2])
def test_language_models(name, both):
    model, plain = both(name)
    prompts = [prompt(model, text) for text in TEXTS]
    answers = ("Paris", "Parma") if model.has_chat_template else (" Paris", " Parma")
    readout = cm.LogitDiff(*answers)
    with taking(model, "batch", "prefix", "layers", "kv_cache"):
        close(cm.score(model, prompts, readout), [plain.margin(p, *answers) for p in prompts], 1e-3)
        acts = cm.cache(model, prompts, ["attn_out", "resid_post"], layers=[7])
        result = cm.patch(model, prompts[1], prompts[0], readout, at="cue")
        d = cm.Direction(
            "blocks.7.hook_resid_post", acts["resid_post", 7][0] - acts["resid_post", 7][2]
        )
        edits = {"cue": cm.ablate(d, "cue"), "all": cm.ablate(d, layers="all")}
        found = cm.replies(model, prompts, edits, max_new_tokens=6)
    for kind in ("attn_out", "resid_post"):
        close(acts[kind, 7], [plain.activations(p, kind, 7)[-1] for p in prompts], 1e-3)
    spans = [plain.span(p, NOTE) for p in prompts]
    patched = plain.patched(prompts[1], prompts[0], *answers, "resid_post", [7], spans[1], spans[0])
    close(result.patched[0, 7], patched, 1e-3)
    everywhere = [("resid_post", layer, removing(d.vector)) for layer in range(model.n_layers)]
    assert found["all"][2].token_ids == plain.greedy(prompts[2], 6, everywhere)
    assert found["cue"][2].token_ids == plain.greedy(
        prompts[2], 6, [("resid_post", 7, removing(d.vector, spans[2]))]
    )


@pytest.mark.parametrize("name", [CHAT, GPT2])
@torch.no_grad()
def test_the_sites_are_those_of_transformer_lens(name):
    model = cm.load(name, device="cpu")
    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    bridge.set_use_attn_result(True)
    kinds = ["embed", "q", "k", "v", "attn_scores", "pattern", "result", "post"]
    kinds += ["rot_q", "rot_k"] * (name == CHAT)
    sites = [cm.Site.of(kind, layer) for kind in kinds for layer in (5, model.n_layers - 1)]
    names, text = [site.name for site in sites], "When John and Mary left, John gave it to"
    ids = model.tokenizer(text, return_tensors="pt")["input_ids"]
    logits, theirs = bridge.run_with_cache(ids, names_filter=names)
    whole, by_token = model.run_with_cache(ids, names)[1], cm.cache(model, text, sites, at="all")
    for site in sites:
        # A hidden key's score is the lowest float in the bridge, and -inf here.
        expected = theirs[site.name].where(theirs[site.name] > -1e38, -torch.inf)
        for found in (
            whole[site.name],
            by_token[site][0][None].movedim(1, site.spec.position_axis),
        ):
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)

    def halve_one(value, hook):
        value[:, 2] *= 0.5  # A position, or in scores and patterns a head.
        return value

    hooks = [(lambda name: name in names, halve_one)]
    expected = bridge.run_with_hooks(ids, fwd_hooks=hooks)
    close(model.run_with_hooks(ids, fwd_hooks=hooks), expected, 1e-3)
    assert (expected - logits).abs().max() > 1


@pytest.mark.parametrize("name", [CHAT, VLM])
def test_the_answer_is_spelled_as_the_model_would_spell_it(name, both):
    model, plain = both(name)
    cases = [
        ("Where is the sea?\n(A) In the mountains\n(B) At the beach", "The answer is (", "B"),
        ("Give the capital of France as JSON.", '{"capital": "', "Paris"),
        ("What is the capital of France?", "The capital of France is **", "Paris"),
        ("What is the capital of France?", "**Answer:**", "Paris"),
        ("What is the capital of France?", None, "Paris"),
        ("A pen costs $5. What does it cost?", "It costs $", "5"),
        ("Say the number -5.", "The number is -", "5"),
        ("Say: 中国的首都是北京", "中国的首都是", "北京"),
    ]
    prompts = [cm.Prompt(ask, prefill=prefill) for ask, prefill, _ in cases]
    scores = cm.score(model, prompts, cm.LogProb([answer for *_, answer in cases]))
    for (ask, prefill, answer), score in zip(cases, scores, strict=True):
        start = plain.answer(cm.Prompt(ask), prefill) if prefill else []
        inputs, spellings = reference.extended(plain.inputs(cm.Prompt(ask)), start), []
        for ids in map(plain.ids, (answer, f" {answer}")):
            logits = plain.logits(reference.extended(inputs, ids[:-1]))[-len(ids) :]
            spellings.append(logits.log_softmax(-1)[range(len(ids)), ids].sum())
        close(score, max(spellings), 2e-3)


def test_the_ioi_example_finds_the_published_circuit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["ioi.py", str(tmp_path)])
    script = Path(__file__).parents[1] / "experiments" / "examples" / "ioi.py"
    found = runpy.run_path(str(script), run_name="__main__")
    positive, negative = (
        set(line.split()[3:]) for line in capsys.readouterr().out.splitlines()[:2]
    )
    assert (positive, negative) == ({"5.5", "8.6", "8.10", "9.9"}, {"10.7", "11.10"})
    name, last = found["positions"].transfer[:, [10, -1]].T
    assert name[7] > 0.5 > last[7]
    assert last[9] > 0.5 > name[9]
    assert torch.all(found["positions"].transfer[:, :10] == 0)
    assert (tmp_path / "heads.html").exists()


def test_the_ioi_attention_recipe_reports_the_attention_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ioi_attention.py", str(tmp_path)])
    found, plain = run_recipe("examples/ioi_attention", DRAWS=1), reference.real(GPT2)
    plain.hf.set_attn_implementation("eager")
    plain.tokenizer.pad_token = plain.tokenizer.eos_token
    prompts = list(found["prompts"]["prompt"])
    inputs = plain.tokenizer([p.text for p in prompts], padding=True, return_tensors="pt")
    with torch.no_grad():
        patterns = plain.hf.transformer(**inputs, output_attentions=True).attentions
    names = torch.tensor([plain.ids(f" {name}") for name in found["NAMES"]])
    rows, last = range(len(prompts)), inputs["attention_mask"].sum(1) - 1
    first, second, third = torch.isin(inputs["input_ids"], names).nonzero()[:, 1].view(-1, 3).T
    is_repeated = inputs["input_ids"][rows, first] == inputs["input_ids"][rows, third]
    keys, table = {"IO": second.where(is_repeated, first), "S2": third}, found["table"]
    for label, (heads, key, paper) in found["CLASSES"].items():
        masses = torch.stack([patterns[n][rows, head, last, keys[key]] for n, head in heads])
        expected = [*masses.mean(1).tolist(), float(masses.mean())]
        assert list(table["mass"][table["key"] == key]) == pytest.approx(expected, abs=1e-4)
        assert expected[-1] == pytest.approx(paper, abs=0.1), label
    assert (tmp_path / "IO.html").exists()


@pytest.mark.parametrize("how", ["pooled", "whole", "running means", "stored"])
def test_a_direction_that_is_mostly_the_first_token_says_so(how, tmp_path):
    model, site = cm.load("openai-community/gpt2"), "blocks.6.hook_resid_post"
    short = ["The cat sat down.", "The dog ran off."]
    long = [text + " It was a long day, and nobody knew what would come of it." for text in short]
    run = {
        "pooled": partial(cm.cache, pool="mean"),
        "whole": cm.cache,
        "running means": cm.mean_activations,
        "stored": lambda *args: cm.cache(*args, store=tempfile.mkdtemp(dir=tmp_path)),
    }[how]
    with pytest.warns(UserWarning, match=r"(9\d|10\d)% of this .* at=slice\(1, None\)"):
        cm.diff_of_means(*(run(model, texts, site, "all") for texts in (short, long)))
    with warnings.catch_warnings(action="error"):
        cm.diff_of_means(*(run(model, texts, site, slice(1, None)) for texts in (short, long)))
        cm.diff_of_means(*(run(model, texts, site, "all") for texts in (short[:1], short[1:])))


def test_fits_on_a_default_store_leave_out_an_outsize_first_token(tmp_path):
    model, site = cm.load("openai-community/gpt2"), "blocks.6.hook_resid_post"
    short = ["The cat sat down.", "The dog ran off."]
    long = [text + " It was a long day, and nobody knew what would come of it." for text in short]
    means = []
    for text in short + long:
        ids = model.tokenizer(text, return_tensors="pt").input_ids.to(model.device)
        with torch.no_grad():
            means.append(model.hf(ids, output_hidden_states=True).hidden_states[7][0, 1:].mean(0))
    plain = [{site: half} for half in torch.stack(means).cpu().chunk(2)]
    for name, texts in {"short": short, "long": long, "both": short + long}.items():
        cm.collect(model, texts, site, out=tmp_path / name)
    both, is_short = cm.open_store(tmp_path / "both"), torch.arange(4) < 2
    stores = [cm.open_store(tmp_path / name) for name in ("short", "long")]
    expected = plain[0][site].mean(0) - plain[1][site].mean(0)
    null = cm.shuffled_directions(*plain, 1)[site][0].vector
    for sides in (stores, [both.where(is_short), both.where(~is_short)]):
        with warnings.catch_warnings(action="error"):
            found = cm.diff_of_means(*sides)[site].vector
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        found = cm.shuffled_directions(*sides, 1)[site][0].vector
        torch.testing.assert_close(found, null, atol=1e-3, rtol=1e-3)


def test_a_store_of_means_says_when_the_first_token_is_in_them(tmp_path):
    model = cm.load("openai-community/gpt2")
    with pytest.warns(UserWarning, match=r"at=slice\(1, None\)"):
        cm.collect(model, ["The cat sat down."], at="all", layers=6, pool="mean", out=tmp_path)


def test_default_means_lack_an_outsize_first_token_and_no_store_mixes_the_two(tmp_path):
    model, site = cm.load("openai-community/gpt2"), "blocks.6.hook_resid_post"
    texts = ["The cat sat down.", "It was a long day, and nobody knew what would come of it."]
    collect = partial(cm.collect, model, texts, site, pool="mean")
    with torch.no_grad():
        inputs = (model.tokenizer(text, return_tensors="pt").to(model.device) for text in texts)
        rows = [model.hf(**x, output_hidden_states=True).hidden_states[7][0].cpu() for x in inputs]
    for _ in ("filled", "resumed"):
        with warnings.catch_warnings(action="error"):
            found = collect(out=tmp_path / "default")[site]
        expected = torch.stack([each[1:].mean(0) for each in rows])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(cm.CredmechError, match="'all'"), warnings.catch_warnings(action="ignore"):
        collect(out=tmp_path / "default", at="all")
    for at in ("all", None):
        with pytest.warns(UserWarning, match="pooled into these means"):
            found = collect(out=tmp_path / "all", at=at)[site]
        expected = torch.stack([each.mean(0) for each in rows])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
