"""Odd models: sites that cannot be right, parts named by hand, and `check`."""

from functools import partial

import pytest
import torch
import transformers
from typer.testing import CliRunner

import credmech as cm
from credmech.cli import app
from tests import reference
from tests.support import TEXTS, close, fresh, shared
from tests.tiny import checkpoint


def test_parallel_branches_have_no_stream_between_them():
    with pytest.raises(cm.CredmechError, match=r"hook_resid_mid.*run in parallel"):
        cm.cache(shared("gpt_neox"), "Hi", "resid_mid")


def test_a_dropout_that_both_branches_share_stands_for_neither():
    tokenizer = reference.tiny("gpt2").tokenizer
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    hf = transformers.PhiForCausalLM(transformers.PhiConfig(vocab_size=len(tokenizer), **sizes))
    kinds = ["resid_pre", "attn_out", "mlp_out", "resid_post"]
    before, attention, mlp, after = cm.cache(
        cm.wrap(hf, tokenizer), "Hi there", kinds, layers=1
    ).values()
    close(before + attention + mlp, after, 1e-6)


def test_blocks_that_borrow_keys_and_values_limit_where_a_pass_starts():
    model = shared("gemma4")
    lenders = [
        n for n, block in enumerate(model.anatomy.blocks) if block.self_attn.store_full_length_kv
    ]
    assert model.anatomy.starts == (*range(min(lenders) + 1), model.n_layers)


def test_a_user_can_name_a_branch_that_is_not_found():
    plain = reference.tiny("llama")

    def squashed(block, h, **kwargs):
        h = h + block.self_attn(block.input_layernorm(h), **kwargs)[0]
        return (h + block.mlp(block.post_attention_layernorm(h))).tanh()

    def odd(**options):
        model = fresh("llama", **options)
        for block in model.anatomy.blocks:
            block.forward = partial(squashed, block)
        return model

    with pytest.raises(cm.CredmechError, match=r"add up.*Parts"):
        cm.cache(odd(), TEXTS[0], "mlp_out")
    named = cm.cache(odd(parts=cm.Parts(mlp_out="mlp")), TEXTS[0], "mlp_out")
    close(named["mlp_out", 0][0], plain.activations(TEXTS[0], "mlp_out", 0)[-1])


def test_check_catches_a_part_that_was_named_wrongly():
    found = cm.check(fresh("olmo2", parts=cm.Parts(attn_out="self_attn")))
    assert not found.ok
    assert "attn_out do not add up" in str(found)


def test_check_catches_a_model_that_reads_ahead():
    model = fresh("llama")
    block = model.anatomy.blocks[0]
    block.forward = lambda h, *args, own=block.forward, **kw: own(h + h.mean(1, True), *args, **kw)
    assert "Later tokens change earlier logits" in str(cm.check(model))


def test_the_command_shows_sites_answers_and_shortcuts_for_a_four_bit_model():
    options = ["--load-in-4bit", "--device-map", "cpu", "--processor", "do_image_splitting=false"]
    result = CliRunner().invoke(app, ["check", str(checkpoint("smolvlm")), *options])
    assert result.exit_code == 0, result.output
    for expected in ("the input of self_attn.o_proj, 4 heads", "[' Yes']", "prefix", "OK"):
        assert expected in result.output


def test_the_command_fails_when_a_result_would_be_wrong(tmp_path):
    model = fresh("llama")
    model.anatomy.blocks[2].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.hf.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["check", str(tmp_path)])
    assert result.exit_code == 1
    assert "first at blocks.2." in result.output
