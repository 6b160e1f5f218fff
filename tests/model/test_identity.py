"""Which changes make another model, for a direction and for saved work."""

import copy
import json
import shutil

import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import PreTokenizer
from torch.nn.utils import prune

import credmech as cm
from credmech.store.runs import open_run
from credmech.study import Study
from tests.model.four_bit import cpu_with_bf16
from tests.sae.data import SITE, sentences, tiny
from tests.tiny import checkpoint


@pytest.mark.parametrize("family", ["llama", "smolvlm", "gpt_oss"])
def test_a_small_change_to_any_one_weight_makes_another_origin(family):
    model = cm.wrap(copy.deepcopy(tiny(family).hf), tiny(family).processor)
    base, generator = model.origin, torch.Generator().manual_seed(0)
    for name, weight in model.hf.named_parameters():
        kept = weight.data.clone()
        size = kept.std() if weight.ndim > 1 else 1
        weight.data += 0.05 * size * torch.randn(kept.shape, generator=generator)
        assert not model.origin.matches(base), name
        weight.data.copy_(kept)
    for dtype in (torch.float16, torch.bfloat16):
        assert cm.wrap(copy.deepcopy(model.hf).to(dtype), model.processor).origin.matches(base)


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def base_and_merged(request, tmp_path_factory):
    """The folders of a checkpoint, and of a copy with a rank-1 update of each MLP."""
    base = checkpoint(request.param)
    merged = shutil.copytree(base, tmp_path_factory.mktemp("merged") / "model")
    weights = load_file(merged / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, matrix in weights.items():
        if name.endswith(("up_proj.weight", "c_fc.weight")):
            a, b = (torch.randn(size, generator=generator) for size in matrix.shape)
            matrix += 0.05 * matrix.std() * a.outer(b)
    save_file(weights, merged / "model.safetensors")
    return base, merged


@pytest.mark.parametrize("kind", ["4 bits", "4 bits, packed", "4 bits, nested", "8 bits"])
def test_a_quantised_model_matches_its_own_checkpoint_and_no_other(base_and_merged, kind):
    settings = {"load_in_4bit": True, "bnb_4bit_use_double_quant": "nested" in kind}
    # Both codes are tried. On a CPU, bitsandbytes 0.46 has only NF4.
    settings["bnb_4bit_quant_type"] = "fp4" if "packed" in kind else "nf4"
    settings = {"load_in_8bit": True} if kind == "8 bits" else settings

    def origin(folder, **options):
        config = transformers.BitsAndBytesConfig(**settings)
        with cpu_with_bf16("packed" in kind):
            return cm.load(folder, device="cpu", quantization_config=config, **options).origin

    base, merged = map(origin, base_and_merged)
    plain_base, plain_merged = (cm.load(folder, device="cpu").origin for folder in base_and_merged)
    assert base.matches(plain_base) and plain_merged.matches(merged)
    assert base.matches(origin(base_and_merged[0], dtype="bfloat16"))
    assert not merged.matches(base)
    if kind in ("4 bits", "4 bits, packed"):
        assert not merged.matches(plain_base) and not plain_merged.matches(base)


def test_pruning_makes_another_origin():
    model = cm.wrap(copy.deepcopy(tiny("llama").hf), tiny("llama").tokenizer)
    prune.l1_unstructured(model.hf.model.layers[1].self_attn.k_proj, "weight", 0.5)
    assert not model.origin.matches(tiny("llama").origin)


def test_two_checkpoints_of_one_name_are_told_apart_with_the_way_round():
    base = tiny("llama")
    tuned = cm.wrap(copy.deepcopy(base.hf), base.tokenizer)
    tuned.hf.model.layers[1].self_attn.v_proj.weight.data *= 1.1
    a, b = (cm.cache(model, "the cat", SITE) for model in (base, tuned))
    said = r"weights (\w{6}) and .* weights (?!\1)\w{6}\. .*1\.self_attn\.v_proj"
    with pytest.raises(cm.CredmechError, match=f"{said}.*acts.origin = None"):
        cm.diff_of_means(a, b)
    b.origin = None
    d = cm.diff_of_means(a, b)[SITE]
    with pytest.raises(cm.CredmechError, match=rf"{said}.*cm.Direction\(d.site, d.vector\)"):
        cm.logits(tuned, "the cat", cm.steer(d, 1))
    cm.logits(tuned, "the cat", cm.steer(cm.Direction(d.site, d.vector), 1))


def test_many_directions_share_one_origin_in_their_file(tmp_path):
    d = cm.Direction(SITE, torch.ones(2), tiny().origin)
    cm.save_directions({str(n): d for n in range(100)}, tmp_path / "d")
    assert (tmp_path / "d").stat().st_size < 10 * len(json.dumps(d.origin.to_dict()))
    assert cm.load_directions(tmp_path / "d")["99"].origin == d.origin


def split_finely(tokenizer):
    split = {"type": "Split", "pattern": {"Regex": ".{1,2}"}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, tokenizer["pre_tokenizer"]]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


@pytest.mark.parametrize(
    "change",
    [
        split_finely,
        lambda tokenizer: tokenizer.update(normalizer={"type": "NFKC"}),
        lambda tokenizer: tokenizer["model"]["merges"].pop(),
    ],
)
def test_a_study_and_a_store_refuse_a_tokenizer_with_other_rules(change, tmp_path):
    def scores(run):
        run.table("scores", cm.measure, run.model, run.design, cm.LogProb(" cat"))

    study = Study("s", "", lambda *_: pd.DataFrame({"prompt": sentences(2)}), [scores], [])
    uses = [
        lambda model: study.run(model, tmp_path / "run"),
        lambda model: cm.collect(model, sentences(2), SITE, out=tmp_path / "store"),
    ]
    file = shutil.copytree(checkpoint("olmo2"), tmp_path / "model") / "tokenizer.json"
    change(tokenizer := json.loads(file.read_text("utf-8")))
    file.write_text(json.dumps(tokenizer), "utf-8")
    other = cm.load(file.parent)
    for use in uses:
        use(tiny("olmo2"))
        with pytest.raises(cm.CredmechError, match="tokenizer_rules was"):
            use(other)


def test_merges_count_beside_a_step_in_python_and_in_a_tokenizer_that_is_all_python(tmp_path):
    class Whole:
        def pre_tokenize(self, text):
            pass

    vocabulary = {token: n for n, token in enumerate(["<unk>", "a", "q", "z", "qz", "zq"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))

    def with_a_step(merge):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [merge]))
        tokenizer = transformers.TokenizersBackend(tokenizer_object=backend)
        tokenizer.backend_tokenizer.pre_tokenizer = PreTokenizer.custom(Whole())
        return tokenizer

    def all_python(merge):
        (tmp_path / "merges.txt").write_text(f"#version: 0.2\n{' '.join(merge)}\n")
        return transformers.CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt")

    for make in (with_a_step, all_python):
        models = (cm.wrap(tiny().hf, make(tuple(merge))) for merge in ("qz", "qz", "zq"))
        first, again, other = (model.describe() for model in models)
        assert first == again != other


def test_padding_a_batch_leaves_the_tokenizer_the_same():
    model = cm.load(checkpoint("llama"))
    before, model.tokenizer.pad_token = model.describe(), model.tokenizer.eos_token
    model.tokenizer(["a", "b c"], padding=True, truncation=True, max_length=4)
    assert model.describe() == before


def test_another_eos_token_is_another_tokenizer():
    model = cm.load(checkpoint("llama"))
    before, model.tokenizer.eos_token = model.describe(), model.tokenizer.bos_token
    assert model.describe() != before


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize(
    "messages",
    [
        [calling(a="cat", b="dog"), calling(b="dog", a="cat")],
        [{"role": "system", "content": c} for c in ("cat", [{"type": "text", "text": "cat"}])],
    ],
)
def test_equal_prompts_with_other_tokens_do_not_share_saved_work(messages, tmp_path):
    model, readout = cm.load(checkpoint("olmo2")), cm.LogProb("cat")
    model.tokenizer.chat_template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{{ m.content[0].text }} {% endif %}{{ m.tool_calls | default('') | tojson }}{% endfor %}"
    )
    first, second = ([cm.Prompt([m, {"role": "user", "content": "the"}])] for m in messages)
    assert first == second and model.tokens(first[0]) != model.tokens(second[0])
    for _ in range(2):
        cm.collect(model, ["a", *first], SITE, out=tmp_path / "store")
    with pytest.raises(cm.CredmechError, match="prompt 1 is another"):
        cm.collect(model, ["a", *second], SITE, out=tmp_path / "store")
    for prompts in (first, second):
        frame = pd.DataFrame({"prompt": prompts})

        def compute(_, frame=frame):
            return cm.measure(model, frame, readout)

        with open_run(tmp_path / "run", "sweep", {}) as run:
            by_item = run.rows("items", prompts, compute, depends_on=model)
            by_frame = run.rows("frame", [0], compute, depends_on=(model, frame))
        assert by_item["score"][0] == by_frame["score"][0] == compute(0)["score"][0]
