"""Direct effects equal each part's output, unembedded by hand with the final norm's scale held."""

import pandas as pd
import pytest
import torch

import credmech as cm
from tests.circuits.support import TWINS, YES, pairs, twin_of
from tests.support import close, fresh, plain_of, ragged, shared


def unembedding(model, norm, final):
    """The vector whose product with a part of the stream is its share of Yes − No."""
    yes, no = (model.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
    weight = model.hf.get_output_embeddings().weight.detach()
    vector = (weight[yes] - weight[no]) * norm.weight.detach()
    if isinstance(norm, torch.nn.LayerNorm):
        return (vector - vector.mean()) / (final.var(correction=0) + norm.eps).sqrt()
    return vector / (final.square().mean() + norm.variance_epsilon).sqrt()


@pytest.mark.parametrize("name", TWINS)
def test_heads_mlps_and_neurons(name):
    model, twin, prompts = shared(name), twin_of(name), ragged(shared(name))
    effects = {
        s: cm.direct_effects(model, prompts, YES, s) for s in ("z", "attn_out", "mlp_out", "post")
    }
    for index, sample in enumerate(prompts):
        outputs = {node: value[-1].detach() for node, value in twin.run(sample)[1].items()}
        final = twin.plain.activations(sample, "resid_post", 3)[-1]
        vector = unembedding(model, twin.final_norm, final)
        heads = [torch.stack([outputs[node] @ vector for node in twin.heads(n)]) for n in range(4)]
        close(effects["z"].values[index], heads)
        close(effects["mlp_out"].values[index], [outputs[f"m{n}"] @ vector for n in range(4)])
        close(effects["z"].others["embedding"][index], outputs["input"] @ vector)
        close(effects["z"].score[index], twin.plain.margin(sample, "Yes", "No"))

        *_, down = (m for m in twin.blocks[2].mlp.modules() if hasattr(m, "weight"))
        seen = []
        with down.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0][0, -1])):
            twin.plain.logits(twin.plain.inputs(sample))
        weight = (down.weight if name == "gpt2" else down.weight.T).detach()
        close(effects["post"].values[index, 2], seen[0] * (weight @ vector))
    for result in effects.values():
        parts = result.parts.drop(columns="prompt")
        assert list(parts.drop(columns="score").sum(axis=1)) == pytest.approx(
            parts["score"], abs=1e-4
        )


def test_a_norm_after_the_heads_is_held_too():
    model, sample = shared("olmo2"), pairs(shared("olmo2"))[0][0]
    plain, block = plain_of(model, "olmo2"), shared("olmo2").anatomy.blocks[1]
    vector = unembedding(model, model.hf.model.norm, plain.activations(sample, "resid_post", 3)[-1])
    z, norm = plain.activations(sample, "z", 1)[-1], block.post_attention_layernorm
    heads = (z * block.self_attn.o_proj.weight).T.unflatten(0, (4, -1)).sum(1)
    scale = norm.weight / (heads.sum(0).square().mean() + norm.variance_epsilon).sqrt()
    close(cm.direct_effects(model, sample, YES).effect[1], (heads * scale @ vector).detach())


@pytest.mark.parametrize("name", ["gemma3", "granite", "gpt_oss", "qwen3_5", "opt", "bloom"])
def test_other_families_heads_sum_to_their_branch_less_its_bias(name):
    model, prompts = shared(name), ragged(shared(name))
    heads, branches = (cm.direct_effects(model, prompts, YES, site) for site in ("z", "attn_out"))
    bias = heads.others["biases"] - branches.others["biases"]
    close(heads.values.nansum((1, 2)) + bias, branches.values.sum(1))
    assert bool(bias.abs().max() > 1e-4) == (name in ("gpt_oss", "opt", "bloom"))


def test_any_linear_function_of_the_logits_and_answers_that_begin_alike():
    model, prompts = shared("gpt2"), ragged(shared("gpt2"))
    yes, no = (model.tokenizer.encode(word)[0] for word in ("Yes", "No"))
    metric = cm.Metric(lambda logits, k: k * (logits[:, yes] - logits[:, no]) + 3, [1, 2, -1])
    plain, scaled = (cm.direct_effects(model, prompts, linear) for linear in (YES, metric))
    close(scaled.values, plain.values * torch.tensor([1, 2, -1])[:, None, None])
    late = cm.direct_effects(model, "Say", cm.LogitDiff("?Yes", "?No"))
    close(late.values, cm.direct_effects(model, "Say?", YES).values)


def test_cells_go_by_groups_and_many_prompts_keep_their_order():
    model, texts = shared("gpt2"), [f"Is {n * 37} {'a' * (n % 5)} it?" for n in range(70)]
    frame = pd.DataFrame({"prompt": texts, "kind": ["rare"] + ["common"] * 69})
    effects = cm.direct_effects(model, frame, YES, "mlp_out", groups="kind")
    close(
        effects.values[[0, 69]],
        cm.direct_effects(model, [texts[0], texts[69]], YES, "mlp_out").values,
    )
    by_kind = effects.table.groupby(["layer", "kind"])["effect"].mean().groupby("layer").mean()
    assert list(effects.cells["value"]) == pytest.approx(list(by_kind), abs=1e-5)
    assert effects.top(1)["layer"][0] == by_kind.abs().idxmax()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_soft_cap_is_refused(dtype):
    model = fresh("gemma3", dtype=dtype)
    text = cm.wrap(text_only(model), model.tokenizer)
    cm.direct_effects(text, "Is it?", YES)
    text.hf.config.final_logit_softcapping = 10.0
    with pytest.raises(cm.CredmechError, match="soft cap"):
        cm.direct_effects(text, "Is it?", YES)


def test_under_autocast_the_parts_are_near_those_in_fp32():
    model, prompts = shared("gpt2"), ragged(shared("gpt2"))
    with torch.autocast("cpu", torch.bfloat16):
        effects = cm.direct_effects(model, prompts, YES)
    close(effects.values, cm.direct_effects(model, prompts, YES).values, 0.05)


def text_only(model):
    from transformers import Gemma3ForCausalLM

    hf = Gemma3ForCausalLM(model.hf.config.text_config).to(model.dtype)
    hf.model, hf.lm_head = model.hf.model.language_model, model.hf.lm_head
    return hf


@pytest.mark.parametrize(
    ("name", "readout", "site", "message"),
    [
        ("gpt2", cm.LogProb("Yes"), "z", "A LogProb is not linear"),
        ("gpt2", cm.KL(), "z", "A KL is not linear"),
        ("gpt2", cm.LogitDiff("Paris is it", "No"), "z", "more than their last token"),
        ("gpt2", cm.LogitDiff("Paris is it", "Parma is not"), "z", "more than their last token"),
        ("gpt2", lambda logits: logits.softmax(-1)[:, 5], "z", "a softmax in your function"),
        ("gpt2", lambda logits: logits[:, 5] - logits.amax(-1), "z", "not linear"),
        ("gpt2", lambda logits: logits.argmax(-1), "z", "can differentiate"),
        ("gpt2", YES, "resid_post", "takes one of the sites"),
        ("gemma4", YES, "z", "scales the stream"),
        ("gpt_oss", YES, "post", "mixture of experts"),
    ],
)
def test_what_has_no_parts_is_refused(name, readout, site, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.direct_effects(shared(name), ragged(shared(name)), readout, site)
