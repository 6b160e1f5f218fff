"""Where `load` puts a model, in which dtype, and what it says where it cannot."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import credmech as cm
from credmech.model.loading import load as loading
from credmech.store import processes
from tests import reference
from tests.devices import pretend
from tests.support import TEXTS, close, fresh, shared, watching
from tests.tiny import checkpoint

YES_NO = cm.LogitDiff("Yes", "No")
GIB = 2**30
# The sizes of Qwen2.5-7B, whose model card gives 7.61B parameters.
SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}


class LoadingError(Exception):
    """Raised in place of reading weights."""


@pytest.fixture
def asked(monkeypatch):
    """A function that gives what `load` would ask of transformers."""

    def stop(files, options):
        raise LoadingError(options)

    def ask(folder, **options):
        with pytest.raises(LoadingError) as found:
            cm.load(folder, **options)
        return found.value.args[0]

    monkeypatch.setattr(loading, "_weights", stop)
    return ask


def described(folder, config):
    """A checkpoint with a config and a tokenizer, and no weights."""
    config.save_pretrained(folder)
    reference.tiny("llama").tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def seven_b(tmp_path):
    return described(tmp_path, transformers.Qwen2Config(**SEVEN_B, dtype="bfloat16"))


@pytest.mark.parametrize(
    ("count", "gib", "device_map", "dtype"),
    [(8, 80, "cuda:0", torch.float32), (8, 40, "cuda:0", "auto"), (2, 15, "auto", "auto")],
)
def test_a_model_takes_one_gpu_and_fp32_where_it_fits(
    seven_b, asked, count, gib, device_map, dtype
):
    with pretend.cuda(count=count, memory=gib * GIB):
        found = asked(seven_b)
        assert asked(seven_b, dtype="fp16")["dtype"] == torch.float16
        assert asked(seven_b, device=1, load_in_4bit=True)["device_map"] == 1
        assert asked(seven_b, dtype={"": "float16"})["dtype"] == {"": "float16"}
        assert asked(seven_b, device_map="auto")["device_map"] == "auto"
    assert (found["device_map"], found["dtype"]) == (device_map, dtype)


@pytest.mark.parametrize(
    "kernel",
    [
        "flash_attention_2",
        "flash_attention_4",
        "paged|flash_attention_3",
        "kernels-community/vllm-flash-attn3@main",
        {"": "sdpa", "vision_config": "flash_attention_2"},
    ],
)
def test_flash_attention_gets_16_bits_and_refuses_fp32(tmp_path, asked, kernel):
    for saved, expected in [("float16", torch.float16), ("float32", torch.bfloat16)]:
        folder = described(tmp_path, transformers.LlamaConfig(num_hidden_layers=1, dtype=saved))
        assert asked(folder, attn_implementation=kernel)["dtype"] == expected
    assert asked(folder, attn_implementation=kernel, dtype="fp16")["dtype"] == torch.float16
    for dtype in ("float32", "auto"):
        with pytest.raises(cm.CredmechError, match=r"only 16 bits, not torch\.float32"):
            cm.load(folder, attn_implementation=kernel, dtype=dtype)


@pytest.mark.parametrize("kernel", ["sdpa", "kernels-community/metal-flash-sdpa"])
def test_a_kernel_that_takes_fp32_gets_it(asked, kernel):
    assert asked(checkpoint("llama"), attn_implementation=kernel)["dtype"] == torch.float32


def test_a_sharded_model_may_exceed_one_gpu_and_is_placed_by_transformers(seven_b, asked):
    with pretend.cuda(count=4, memory=8 * GIB):
        assert "device_map" not in asked(seven_b, distributed_config={"tp_size": 4})
        assert "device_map" not in asked(seven_b, tp_plan="auto", tp_size=4)
        assert asked(seven_b, tp_plan="auto")["device_map"] == "auto"  # With no launcher.


def test_a_busy_gpu_is_passed_over_and_does_not_change_the_dtype(seven_b, asked):
    with pretend.cuda(count=3), pytest.MonkeyPatch.context() as patch:
        free = [20 * GIB, 70 * GIB, 70 * GIB]
        patch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu.index], 80 * GIB))
        found = asked(seven_b)
        with pytest.raises(cm.CredmechError, match=r"21\.5 GB free on cuda:0.*bfloat16.* 15\.2 GB"):
            cm.load(seven_b, device="cuda:0")
    assert (found["device_map"], found["dtype"]) == ("cuda:1", torch.float32)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(seven_b, asked):
    message = r"7\.62B parameters take 15\.2 GB in bfloat16.* 8\.59 GB free.*--load-in-4bit"
    with pretend.cuda(memory=8 * GIB):
        with pytest.raises(cm.CredmechError, match=message):
            cm.load(seven_b)
        assert asked(seven_b, load_in_4bit=True)["dtype"] == torch.bfloat16
        assert asked(seven_b, num_hidden_layers=2, layer_types=["full_attention"] * 2)
    with pretend.mps(), pytest.raises(cm.CredmechError, match=r"30\.5 GB in float32"):
        cm.load(seven_b)
    with pytest.raises(cm.CredmechError, match=r"GB of memory.*still too much"):
        cm.load(seven_b, device="cpu", vocab_size=10**9)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "does not fit"),
        (RuntimeError("CUDA error: no kernel image is available"), "no kernel image.*nvidia-smi"),
    ],
)
def test_a_device_that_fails_while_loading_gets_a_message(error, message, monkeypatch):
    def fail(files, options):
        raise error

    monkeypatch.setattr(loading, "_weights", fail)
    with pytest.raises(cm.CredmechError, match=message):
        fresh("llama")


def test_a_gpu_that_torch_cannot_use_is_named_and_the_cpu_still_works(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). P")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    for options in ({}, {"device": "cuda"}, {"device_map": "auto"}):
        with pytest.raises(
            cm.CredmechError, match=r"version 12040\)\. nvidia-smi.*--device-map cpu"
        ):
            cm.load(checkpoint("llama"), **options)
    assert fresh("llama").device.type == "cpu"
    assert processes.own_gpus() == []


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "not a device"), ("cuda:2", "sees 2 GPUs")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pretend.cuda(count=2), pytest.raises(cm.CredmechError, match=message):
        fresh("llama", device=device)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_memory_that_runs_out_for_one_sequence_gets_a_message(error):
    model = shared("llama")

    def run_out(state):
        raise error("MPS backend out of memory (MPS allocated: 9.06 GiB)")

    with (
        watching(model.anatomy.blocks[0].mlp.up_proj, run_out),
        pytest.raises(cm.CredmechError, match=r"one sequence at a time.*prompt 1.*tokens"),
    ):
        cm.score(model, TEXTS, YES_NO)


def test_mxfp4_weights_that_will_be_expanded_are_announced_before_loading(tmp_path, asked):
    # The sizes of GPT-OSS-20B, which has 21B parameters.
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    config.quantization_config = {"quant_method": "mxfp4"}
    folder = described(tmp_path, config)
    with pretend.cuda(), pytest.warns(UserWarning, match=r"to 41\.8 GB.* at 13\.\d GB.*kernels"):
        assert asked(folder)["device_map"] == "cuda:0"


def test_expanded_mxfp4_weights_give_what_their_dense_twin_does(tmp_path):
    folder = shutil.copytree(checkpoint("gpt_oss"), tmp_path / "packed")
    weights, twin = load_file(folder / "model.safetensors"), fresh("gpt_oss")
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1, after the sign bit.
    generator = torch.Generator().manual_seed(0)
    for name, weight in twin.hf.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, weight.mT.shape, generator=generator, dtype=torch.uint8)
            weight.data = (torch.cat([levels, -levels])[codes.long()] / 32).mT.contiguous()
            blocks = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
            scales = torch.full(blocks.shape[:-1], 127 - 5, dtype=torch.uint8)
            del weights[name]
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="MXFP4"):
        model = cm.load(folder, device="cpu")
    found, expected = (
        cm.patch(each, TEXTS[0], TEXTS[2], YES_NO, method="gradient") for each in (model, twin)
    )
    close(found.patched, expected.patched)


def test_gradients_are_refused_where_a_kernel_has_no_backward_pass(monkeypatch):
    model = fresh("gpt_oss")
    mlp = type(model.anatomy.blocks[0].mlp)
    monkeypatch.setattr(mlp, "forward", torch.no_grad()(mlp.forward))
    calls = [
        lambda: cm.patch(model, TEXTS[0], TEXTS[2], YES_NO, method="gradient"),
        lambda: model.run_with_cache(TEXTS[0], incl_bwd=True, return_type="loss"),
        lambda: model.run_with_hooks(TEXTS[0], bwd_hooks=[("blocks.0.hook_resid_pre", print)]),
    ]
    for call in calls:
        with pytest.raises(cm.CredmechError, match=r"blocks\.0\.mlp .* no backward pass"):
            call()
    assert cm.patch(model, TEXTS[0], TEXTS[2], YES_NO).transfer.isfinite().all()
