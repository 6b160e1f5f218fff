"""Rounding is told from a fault by the model's own noise, and results say how large it is."""

import math
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import credmech as cm
from credmech.engine import Row, RowOutcome
from credmech.engine.verify.checked import checked_on
from credmech.engine.verify.compare import excess_of
from credmech.engine.verify.noise import Noise
from credmech.model.hooks.precision import Precision
from tests import reference
from tests.support import TEXTS, close, counting, direction, fresh, shared, steering, taking

pytestmark = pytest.mark.slow

YES_NO = cm.LogitDiff("Yes", "No")


class AsTensorCores(TorchFunctionMode):
    """16-bit products whose fp32 sums run in an order that follows the batch's shape, as on a GPU.

    A CPU's kernels mostly give a row the same bits in any batch, which would leave nothing to test.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear or args[0].dtype == torch.float32:
            return function(*args, **(kwargs or {}))
        state, weight, *bias = (each.float() for each in args if each is not None)
        cut = 8 + state.shape[:-1].numel() % 5 * 8
        first = function(state[..., :cut], weight[:, :cut], *bias).to(args[0].dtype)
        return (first + function(state[..., cut:], weight[:, cut:])).to(args[0].dtype)


def experts(seed):
    tokenizer = reference.tiny("llama").tokenizer
    sizes = {"hidden_size": 64, "intermediate_size": 16, "head_dim": 16, "num_attention_heads": 4}
    config = transformers.GptOssConfig(
        **sizes, vocab_size=len(tokenizer), num_hidden_layers=24, num_local_experts=32,
        num_key_value_heads=2, initializer_range=0.05,
    )  # fmt: skip
    torch.manual_seed(seed)
    return cm.wrap(transformers.GptOssForCausalLM(config).bfloat16().eval(), tokenizer)


@pytest.mark.parametrize("seed", range(4))
def test_a_deep_mixture_of_experts_loses_no_shortcut_in_bf16(seed):
    model = experts(seed)
    with AsTensorCores(), taking(model, "batch", "kv_cache"):
        cm.generate(model, TEXTS, max_new_tokens=6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp32_weights_under_autocast_lose_no_shortcut_and_are_another_model_to_a_run(dtype):
    model = fresh("llama")
    cm.sweep(model, TEXTS, YES_NO, steering(model, "last"))
    before = model.describe()
    with torch.autocast("cpu", dtype), taking(model, "batch", "kv_cache", "layers", "prefix"):
        cm.generate(model, TEXTS, max_new_tokens=8)
        scores = cm.sweep(model, TEXTS, YES_NO, steering(model, "all") | steering(model, "last"))
        assert model.describe() != before
        assert cm.check(model).ok
    assert scores.noise_floor > 0
    assert model.describe() == before


class InTF32(TorchFunctionMode):
    """Products that keep 10 bits of each fp32 factor."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            args = [(x.view(torch.int32) & -(2**13)).view(x.dtype) for x in args[:2]] + [*args[2:]]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("hardware", [InTF32, nullcontext])
def test_tf32_counts_where_it_is_both_permitted_and_taken(hardware, request):
    model = fresh("llama")
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    with hardware(), taking(model, "batch", "kv_cache"):
        cm.generate(model, TEXTS, max_new_tokens=8)
        exact = torch.nn.functional.linear(torch.eye(256) * (1 + 2**-14), torch.eye(256)).max() > 1
        assert model.describe().get("computes_in") == (None if exact else "tf32")


def test_check_finds_no_problem_in_the_noise_of_experts():
    with AsTensorCores():
        model = fresh("gpt_oss", dtype="bfloat16")
        assert cm.check(model).ok
        assert not checked_on(model).refused


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_noise_floors_cover_the_distance_from_fp32_and_are_not_far_larger(name, dtype):
    def results(model):
        directions = [direction(model, layer) for layer in range(4)]
        patched = cm.patch(model, TEXTS[0], TEXTS[2], YES_NO)
        screened = cm.patch(model, TEXTS[0], TEXTS[2], YES_NO, "z", method="gradient")
        knocked = cm.knock_out(model, TEXTS, YES_NO, "mlp_out")
        steered = cm.sweep_steering(model, TEXTS, YES_NO, directions, [-2, 2])
        found = [(each.effect, each.noise_floor) for each in (patched, screened, knocked)]
        return [*found, (steered.change, steered.noise_floor)]

    low, fp32 = fresh(name, dtype=dtype), fresh(name)
    fp32.hf.load_state_dict(low.hf.state_dict())  # As with a checkpoint that is saved in 16 bits.
    shares = []
    for (rounded, floor), (exact, none) in zip(results(low), results(fp32), strict=True):
        assert none is None
        shares.append(float((rounded - exact).abs().max()) / floor)
    # A floor comes from eight draws, so on some CPU one of them is half its usual size.
    assert 0.03 < sum(shares) / len(shares) < 1 and max(shares) < 2


@pytest.mark.parametrize("kind", ["log-probability", "probability"])
def test_a_confident_prompt_does_not_hide_the_noise_of_the_other_rows(kind):
    low, exact = fresh("llama", dtype="bfloat16"), fresh("llama")
    pair, token, norm = TEXTS[::2], 7, exact.hf.model.norm
    # A row of the head that gives the token a logit of 20 after one prompt, and -5 after the other.
    states = norm(cm.cache(exact, pair, layers=-1)["resid_post", 3]).detach()
    row = torch.linalg.pinv(states) @ torch.tensor([20.0, -5.0])
    low.hf.lm_head.weight.data[token] = row
    exact.hf.load_state_dict(low.hf.state_dict())  # As with a checkpoint that is saved in bf16.

    def readout(logits):
        log_p = logits.log_softmax(-1)[:, token]
        return log_p.exp() if kind == "probability" else log_p

    def results(model):
        d = cm.diff_of_means(*(cm.cache(exact, text) for text in pair))["blocks.1.hook_resid_post"]
        steered = cm.sweep_steering(model, pair[0], readout, d, range(-20, 0), "last")
        both_ways = cm.patch_both(model, *pair, readout)
        return [
            (steered.change, steered.noise_floor),
            *((p.effect, p.noise_floor) for p in both_ways),
        ]

    confident = cm.sweep(low, pair[0], readout, {"a": [], "b": []}).noise_floor
    for (rounded, floor), (truth, _) in zip(results(low), results(exact), strict=True):
        assert confident < (rounded - truth).abs().max() < 2 * floor


def test_measuring_the_noise_floor_changes_no_result():
    model = fresh("llama", dtype="bfloat16")
    with pytest.warns(UserWarning, match="undefined"):
        found = cm.patch(model, TEXTS[0], TEXTS[0], YES_NO)
    assert found.noise_floor > 0
    assert not found.effect.any()


@pytest.mark.falls_back
def test_in_fp32_no_noise_excuses_a_result_that_follows_its_batch(monkeypatch):
    monkeypatch.setattr("credmech.model.hooks.quantized._activation_scales", lambda layer: ())
    eight_bits = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)
    model = fresh("llama", quantization_config=eight_bits)
    fast, plain = (
        cm.sweep(model, TEXTS, YES_NO, steering(model, "last"), reuse=r) for r in (True, False)
    )
    close(fast.values, plain.values)


def test_a_gap_under_the_noise_floor_has_no_transfer():
    low, exact = fresh("llama", dtype="bfloat16"), shared("llama")
    # One more word far back, and a readout of it that is small beside another's rounding.
    donor, recipient = (f"{word} " + TEXTS[1] * 3 for word in ("Yes", "No"))
    logits = exact([donor, recipient])[:, -1].detach()
    token = int(((logits[0] - logits[1]).abs() - 0.02).abs().argmin())
    with pytest.warns(UserWarning, match="under the noise floor"):
        found = cm.patch(low, donor, recipient, lambda x: x[:, token])
    assert found.transfer.isnan().all()
    assert cm.patch(exact, donor, recipient, lambda x: x[:, token]).transfer.isfinite().all()


def test_the_noise_floor_shows_wherever_a_result_does_and_is_saved(tmp_path):
    model = fresh("llama", dtype="bfloat16")
    found = cm.patch(model, TEXTS[0], TEXTS[2], YES_NO)
    stated = f"noise floor ±{float(found.transfer_floor.max()):.2g}"
    assert stated in repr(found)
    assert stated in found.plot().layout.title.text
    assert stated in cm.plot_by_depth({"tiny": found}).data[-1].name
    assert found.curve()["noise_floor"].tolist() == found.transfer_floor.tolist()
    found.save(tmp_path / "curve")
    assert cm.load_result(tmp_path / "curve").noise_floor == found.noise_floor
    assert "noise" not in repr(cm.patch(shared("llama"), TEXTS[0], TEXTS[2], YES_NO))


def test_repeating_a_prompt_does_not_lower_the_noise_floor():
    model = fresh("llama", dtype="bfloat16")
    once, often = (
        cm.sweep(model, [TEXTS[0]] * n, YES_NO, steering(model, "last")).noise_floor for n in (1, 8)
    )
    assert often == pytest.approx(once, rel=0.1)


def test_a_logit_differences_noise_floor_takes_a_few_more_tokens():
    model, long = fresh("llama", dtype="bfloat16"), " the" * 1000
    pair = " Yes" + long + " Yes", " No" + long + " No"
    with warnings.catch_warnings(action="ignore"):
        cm.patch(model, *pair, YES_NO)
        with counting(model.anatomy.blocks[0].mlp.up_proj) as tokens:
            assert cm.patch(model, *pair, YES_NO).noise_floor > 0
    assert sum(tokens) < 2030


def test_a_recording_hook_sees_no_dithered_row():
    model, seen = fresh("llama", dtype="bfloat16"), []
    with model.anatomy.blocks[1].register_forward_hook(lambda *_: seen.append(1)):
        found = cm.sweep(model, TEXTS, YES_NO, {"a": [], "b": []})
    assert len(seen) == 6
    assert math.isnan(found.noise_floor)
    assert "not measured" in found.plot().layout.title.text


@pytest.mark.parametrize(
    ("noise_of_other", "other_is_off", "is_refused"),
    [(0.3, 0.02, False), (0.02, 0.02, True), (0.3, 0.9, True)],
)
def test_what_a_rows_own_noise_does_not_explain_is_settled_on_further_rows(
    noise_of_other, other_is_off, is_refused
):
    model = shared("llama")
    first, other = (Row(model.prompt_encoder.encode(cm.Prompt(text))) for text in TEXTS[:2])
    logits, away = torch.randn(2, 1, 256, generator=torch.Generator().manual_seed(0))

    def off_by(share):
        return RowOutcome(0, sample=logits + share * away)

    def plain(row):
        noise = 0.02 if row.prompt is first.prompt else noise_of_other
        return off_by(noise if row.edits else 0)

    noise, further = Noise(plain, Precision.of(torch.bfloat16)), [(other, off_by(other_is_off))]
    assert (excess_of(noise, first, off_by(0.25), off_by(0), further) > 1) == is_refused


@pytest.mark.parametrize("readout", [YES_NO, cm.LogProb("Yes indeed")])
def test_the_floors_of_single_scores_and_of_the_lens_cover_their_distance_from_fp32(readout):
    low, exact = fresh("llama", dtype="bfloat16"), fresh("llama")
    exact.hf.load_state_dict(low.hf.state_dict())
    table, truth = (cm.measure(model, TEXTS, readout) for model in (low, exact))
    assert "noise_floor" not in truth
    assert 0.03 < ((table["score"] - truth["score"]).abs() / table["noise_floor"]).max() < 1
    lens, true_lens = (cm.logit_lens(model, TEXTS, readout) for model in (low, exact))
    assert true_lens.noise_floor is None and "noise_floor" not in true_lens.curve()
    shares = (lens.values - true_lens.values).mean(1).abs() / lens.noise_floor
    assert 0.03 < shares.max() < 1
    assert lens.curve()["noise_floor"].tolist() == lens.noise_floor.tolist()
    assert "noise floor up to ±" in lens.plot().layout.title.text


def test_the_floor_of_a_probability_is_that_of_the_prompt_that_is_least_sure():
    model, texts = fresh("llama", dtype="bfloat16"), [f"{n} Yes the" for n in range(7)]
    logits = cm.logits(model, texts)[:, 7]

    def readout(values):  # Near 0 or 1 for all but the median prompt.
        return (3 * (values[:, 7] - logits.median()) / logits.sort().values.diff().min()).sigmoid()

    floors = cm.measure(model, texts, readout)["noise_floor"]
    alone = cm.measure(model, texts[int(logits.argsort()[3])], readout)["noise_floor"]
    assert floors[0] > 0.5 * alone[0] > 0
