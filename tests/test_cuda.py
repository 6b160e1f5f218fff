"""What only a real GPU can show. experiments/benchmarks/gpu.py runs these with the benchmarks."""

import gc
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

import credmech as cm
from credmech.model.head import read_in_fp32
from tests import reference
from tests.sae.data import fvu, planted
from tests.support import close, direction, fresh, ragged, shared, taking
from tests.tiny import FAMILIES, checkpoint
from tests.tiny.build import write_checkpoint

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
CITIES = cm.LogitDiff("Paris", "Parma")


def conditions(model):
    layers = range(model.n_layers)
    steered = {
        (n, a): [cm.steer(direction(model, n), a, "cue")] for n in layers for a in range(1, 13)
    }
    return {"none": [], **steered, "ablated": [cm.ablate(direction(model, 1), "cue", layers="all")]}


@pytest.mark.parametrize("name", FAMILIES)
def test_fp32_equals_the_cpu(name):
    model, cpu = cm.load(checkpoint(name), dtype="float32"), shared(name)
    assert model.device.type == "cuda"
    prompts, edits = ragged(model), conditions(model)
    with taking(model, "batch", "prefix", "layers", "kv_cache", "image"):
        found = cm.sweep(model, prompts, CITIES, edits)
        replies = cm.replies(model, prompts, {"none": []}, max_new_tokens=6)["none"]
    close(found.values, cm.sweep(cpu, prompts, CITIES, edits).values, 1e-3)
    assert [r.token_ids for r in replies] == [reference.tiny(name).greedy(p, 6) for p in prompts]
    for method in ("exact", "gradient"):
        results = [
            cm.patch(m, prompts[:2], prompts[1:], CITIES, "z", method=method) for m in (model, cpu)
        ]
        close(results[0].patched, results[1].patched, 1e-3)


@pytest.mark.parametrize(
    ("kind", "patch", "pixels"),
    [
        pytest.param(torch.nn.Conv2d, 16, (5, 3, 512, 512), id="smolvlm"),
        pytest.param(torch.nn.Conv3d, (2, 14, 14), (1024, 3, 2, 14, 14), id="qwen2_5_vl"),
    ],
)
@torch.no_grad()
def test_a_patch_embedding_of_real_size_is_in_fp32_during_a_call(kind, patch, pixels):
    """cuDNN picks its kernel by shape, so the tiny checkpoints may not show its TF32."""
    torch.manual_seed(0)
    embed, x = kind(3, 768, patch, patch), torch.randn(pixels)
    exact = embed(x)
    with shared("llama").anatomy.locked():
        close(embed.cuda()(x.cuda()).cpu(), exact, 5e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_low_precision_stays_near_fp32(name, dtype):
    model = fresh(name, device="cuda", dtype=dtype)
    prompts, edits = ragged(model), conditions(model)
    found, exact = (cm.sweep(m, prompts, CITIES, edits).values for m in (model, shared(name)))
    assert (found - exact).abs().median() < (0.2 if dtype == "bfloat16" else 0.03)
    assert cm.check(model).ok


def inside(model):
    """The sites inside attention, the MLP and the image encoder, and edits there, by name."""
    kinds = ["q", "k", "v", "rot_q", "rot_k", "pattern", "result", "post"]
    kinds += [f"vision.{kind}" for kind in kinds]
    known = model.anatomy.names() + model.anatomy.names(vision=True)
    sites = [site for kind in kinds if (site := cm.Site(kind, 1)).name in known]
    reply, corner = ["last", "generated"], cm.Region((0, 0, 40, 50))
    edits = {
        site: cm.transform(site.name, torch.tanh, corner if site.in_encoder else ["cue", *reply])
        for site in sites
    }
    edits["noise"] = cm.add_noise("hook_embed", 0.1, "cue")
    edits["block"] = cm.block_attention(reply, "cue", layers=[1, 3])
    edits["scale"] = cm.scale_attention(8.0, "all", "cue", layers=[1], heads=[1])
    if model.sees_images:
        edits["encoder"] = cm.block_attention("all", corner, heads=[0], part="vision")
    return sites, {"none": [], **edits}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_attention_and_the_sites_inside_blocks_agree_with_the_cpu(name, dtype):
    model, cpu = fresh(name, device="cuda", dtype=dtype), shared(name)
    prompts, (sites, edits) = ragged(cpu), inside(cpu)

    def numbers(m):
        found = cm.cache(m, prompts, sites, at=slice(-3, None))
        return [
            *(torch.cat([rows.flatten() for rows in found[site]]) for site in sites),
            cm.sweep(m, prompts, CITIES, edits).values,
            cm.attention(m, prompts, slice(-9, None), "cue").values,
            cm.sweep_attention(m, prompts, CITIES, "last", "cue", heads="each").patched,
        ]

    def replies(m):
        chosen = {label: edits[label] for label in ("block", "scale")}
        found = cm.replies(m, prompts, chosen, max_new_tokens=4)
        return [reply.token_ids for label in chosen for reply in found[label]]

    with taking(model, "batch", "prefix", "layers", "kv_cache", "image"):
        found, said = numbers(model), replies(model)
    for ours, exact in zip(found, numbers(cpu), strict=True):
        if dtype == "float32":
            close(ours, exact, 1e-3)
        else:
            assert (ours - exact).abs().nanmedian() < 0.1 * exact.abs().nanmean()
    assert dtype != "float32" or said == replies(cpu)


def test_blocks_split_between_gpu_and_cpu():
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": "cpu"}
    places |= {f"model.layers.{layer}": "cpu" if layer % 2 else 0 for layer in range(4)}
    model = cm.load(checkpoint("olmo2"), device_map=places, dtype="float32")
    found, exact = (
        cm.sweep(m, ragged(m), CITIES, conditions(m)).values for m in (model, shared("olmo2"))
    )
    close(found, exact, 1e-3)


def test_four_bit_weights():
    pytest.importorskip("bitsandbytes")
    model = cm.load(checkpoint("qwen2_5_vl"), load_in_4bit=True, dtype="float32")
    fast, plain = (
        cm.sweep(model, ragged(model), CITIES, conditions(model), reuse=r) for r in (True, False)
    )
    close(fast.values, plain.values, 1e-3)
    assert cm.check(model).ok


@contextmanager
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    ("mode", "tolerance"),
    [
        pytest.param(tf32, 0.03, id="tf32"),
        pytest.param(partial(torch.autocast, "cuda", torch.float16), 0.03, id="float16"),
        pytest.param(partial(torch.autocast, "cuda", torch.bfloat16), 0.2, id="bfloat16"),
    ],
)
@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl"])
def test_fp32_weights_under_tf32_or_autocast_lose_no_shortcut(name, mode, tolerance):
    model = fresh(name, device="cuda", dtype="float32")
    prompts, edits = ragged(model), conditions(model)
    with mode(), taking(model, "batch", "prefix", "layers", "kv_cache", "image"):
        found = cm.sweep(model, prompts, CITIES, edits).values
        cm.replies(model, prompts, {"none": []}, max_new_tokens=12)
    exact = cm.sweep(shared(name), prompts, CITIES, edits).values
    assert (found - exact).abs().median() < tolerance


def test_a_deep_mixture_of_experts_in_bf16_loses_no_shortcut(tmp_path):
    config, tokenizer = FAMILIES["gpt_oss"].recipe()
    config.update({"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 4})
    config.layer_types = config.layer_types[:2] * 12
    write_checkpoint(replace(FAMILIES["gpt_oss"], recipe=lambda: (config, tokenizer)), tmp_path)
    model = cm.load(tmp_path, device="cuda", dtype="bfloat16")
    prompts = ragged(model)
    edits = {n: [cm.steer(direction(model, n), 5.0, "cue")] for n in range(0, 24, 2)}
    with taking(model, "batch", "kv_cache"):
        cm.replies(model, prompts, {"none": []}, max_new_tokens=12)
        cm.sweep(model, prompts, CITIES, {"none": [], **edits})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_head_gives_the_logits_of_an_fp32_product(dtype):
    torch.manual_seed(0)
    head = torch.nn.Linear(3584, 2048, bias=False, device="cuda", dtype=dtype)
    state = 8 * torch.randn(2, 5, 3584, device="cuda", dtype=dtype)
    with torch.no_grad(), ExitStack() as stack:
        exact = state.cpu().float() @ head.weight.cpu().float().T
        read_in_fp32(stack, head)
        close(head(state).cpu(), exact, 1e-3)
    assert (exact.to(dtype) - exact).abs().max() > 3e-3, "16-bit logits would pass too"


def test_when_memory_really_runs_out_the_batch_shrinks():
    model = fresh("llama", device="cuda", dtype="float32")
    texts = [f"{n}{' Yes' * 120}" for n in range(256)]
    score = partial(cm.score, model, texts, cm.LogitDiff("Yes", "No"))
    expected = score()
    gc.collect()
    torch.cuda.empty_cache()
    # One MLP of the whole batch needs three tensors of this size. The engine cannot see the limit.
    limit = torch.cuda.memory_reserved() + 16 * 2**20
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with taking(model, "batch"):
            found = score()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    close(found, expected)


def test_an_sae_trains_as_well_as_on_the_cpu_and_the_same_each_time():
    x, _ = planted(12_000)
    # Latents count as dead after one step without firing, so AuxK is at work throughout.
    train = partial(cm.train_sae, x[:10_000], k=4, batch_size=256, steps=300, dead_after=256)
    cpu, gpu, again = (train(device=device) for device in ("cpu", "cuda", "cuda"))
    unseen = x[10_000:]
    assert fvu(unseen, gpu(unseen)) == pytest.approx(fvu(unseen, cpu(unseen)), abs=0.03)
    assert fvu(unseen, gpu(unseen)) < 0.3
    torch.testing.assert_close(again.state_dict(), gpu.state_dict(), atol=0, rtol=0)


def test_the_host_waits_as_often_for_four_times_the_pairs():
    model = cm.load(checkpoint("olmo3"), dtype="bfloat16")

    def waits(count):
        pair = [[f"{n}{cue} the of is" for n in range(count)] for cue in (" Yes", " No")]
        cm.patch(model, *pair, CITIES)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                cm.patch(model, *pair, CITIES)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    assert 0 < waits(8) <= 1.25 * waits(2)
