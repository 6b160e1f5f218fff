"""What each of two processes does with a sharded model, for `test_sharded.py` to look at.

Expected values come from the unsharded model. The processes take turns at computing them.
"""

import json
import os
import sys
import traceback
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
import transformers

import credmech as cm
from credmech.engine import Engine
from credmech.engine.plan.budget import Budget
from credmech.engine.verify.checked import checked_on
from credmech.model.devices import DeviceMemory
from credmech.store import processes
from credmech.store.runs import open_run
from credmech.studies import brand
from credmech.study.command import ModelChoice
from tests.devices.machines import leaves, require_equal
from tests.devices.uses import CITIES, LATE, USES, Lab
from tests.support import TEXTS, fresh, shared
from tests.tiny import checkpoint

RANK = int(os.environ.get("RANK", 0))
CASES = {}
# transformers cannot run Gemma 4 with its embedding sharded.
GEMMA_PLAN = dict.fromkeys(["model.language_model.embed_tokens", "lm_head"], "replicate")


def case(function):
    CASES[function.__name__] = function
    return function


@cache
def sharded(family):
    if family == "gemma4":
        return cm.load(checkpoint(family), distributed_config={"tp_plan": GEMMA_PLAN})
    return ModelChoice(str(checkpoint(family)), tensor_parallel=True).load()


def same_as_unsharded(family, use, rank, folder):
    model, whole = sharded(family), shared(family)
    held, total = (
        sum(getattr(w, "_local_tensor", w).numel() for w in m.anatomy.blocks.parameters())
        for m in (model, whole)
    )
    assert held < 0.8 * total
    found = leaves(use(Lab(model, folder / "sharded")))
    assert model.describe() == whole.describe()
    assert model.origin.to_dict() == whole.origin.to_dict()
    assert not checked_on(model).refused and not model.opaque()
    if rank == RANK:
        with processes.alone():
            require_equal(found, leaves(use(Lab(whole, folder / "whole"))), "float32")


def encoder_heads(lab):
    model, page = lab.model, lab.prompts[0]
    return [
        cm.cache(model, page, ["vision.z", "vision.post"], at="image"),
        cm.score(model, page, CITIES, cm.zero("vision.z", layers=0, heads=1)),
        cm.patch(model, *lab.pairs, CITIES, "vision.z", "image", method="gradient").patched,
    ]


def saes_with_no_store(lab):
    texts = [f"{n} {text}" for n in range(2) for text in TEXTS]
    options = {"k": 4, "expansion": 1, "steps": 3, "checkpoint_every": 1, "store": False}
    table = cm.train_layers(lab.model, texts, lab.folder, layers=[2], **options)
    return table[["loss", "loss_ablated", "fvu"]]


for number, (family, use) in enumerate(
    [
        ("qwen2_5_vl", USES["readouts"]),
        ("llama", USES["sites_inside"]),
        ("llama", USES["generation"]),
        ("llama", USES["circuits"]),
        ("llama", USES["hooks"]),
        ("llama", USES["stores"]),
        ("llama", USES["random_transform"]),
        ("llama", saes_with_no_store),
        ("llama", USES["sae_layers"]),
        ("llama", USES["gradient_patching"]),
        ("olmo2", USES["gradient_patching"]),
        ("gpt_oss", USES["gradient_patching"]),
        ("gemma4", encoder_heads),
    ]
):
    CASES[f"{family}_{use.__name__}"] = partial(same_as_unsharded, family, use, number % 2)


@case
def a_wrapped_model_is_left_as_it_was_and_has_an_fp32_head(folder):
    hf = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint("llama"), dtype=torch.bfloat16, distributed_config={"tp_plan": "auto"}
    )
    whole, seen = fresh("llama", dtype="bfloat16"), {}
    model, ids = cm.wrap(hf, whole.tokenizer), torch.tensor([[5, 6, 7]])
    hf.model.norm.register_forward_hook(lambda _, __, out: seen.update(final=out))
    hf.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: seen.update(post=out))
    with torch.inference_mode():
        logits = model(ids)
    expected = seen["final"].float() @ whole.hf.lm_head.weight.float().T.detach()
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    assert seen["post"].shape[-1] == hf.config.intermediate_size
    hf(ids)
    assert seen["post"].shape[-1] == hf.config.intermediate_size // 2

    before = model.describe()["weights"]
    hf.lm_head.weight.data.to_local()[0, 0] += RANK
    assert before == whole.describe()["weights"] != model.describe()["weights"]


@case
def processes_that_differ_are_stopped(folder):
    model = sharded("llama")
    vector = torch.zeros(model.d_model, requires_grad=True)
    shift = cm.transform(LATE, lambda rows: rows + vector)
    for call in (
        lambda: cm.score(model, "a b" + " c" * RANK, CITIES),
        lambda: cm.score(model, "ab"[RANK], CITIES),
        lambda: cm.score(model, TEXTS[0], CITIES, cm.zero("z", layers=3, heads=RANK)),
        lambda: cm.logits(model, TEXTS[0], shift)[0, RANK].backward(),
    ):
        with pytest.raises(cm.CredmechError, match=r"out of step.*share one model"):
            call()
    torch.testing.assert_close(*(cm.score(m, "a", CITIES) for m in (model, shared("llama"))))


@case
def batches_fit_the_smaller_device_and_are_not_retried(folder):
    model, sizes = sharded("llama"), [2**34, 2**33]
    memory = mock.patch("credmech.engine.plan.budget.memory_of")
    with memory as memory_of, mock.patch.object(model, "d_model", 2**14):
        memory_of.return_value = DeviceMemory(sizes[RANK], sizes[RANK])
        assert Budget.of(model, None).bytes == 2**33 // 16
    full = mock.patch.object(Engine, "_run_passes", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(cm.CredmechError, match="cannot follow a retry"):
        cm.score(model, TEXTS, CITIES)


@case
def a_run_is_written_once_and_resumes_the_unsharded_models(folder):
    model, whole = sharded("llama"), shared("llama")

    def rows(model, run, name):
        return run.rows(name, TEXTS, lambda chunk: cm.measure(model, chunk, CITIES), 2)

    if RANK == 0:
        with processes.alone(), open_run(folder, "sweep", whole.describe()) as run:
            rows(whole, run, "saved")
    with open_run(folder, "sweep", model.describe()) as run:
        with mock.patch.object(Engine, "run", side_effect=AssertionError):
            expected = rows(model, run, "saved")
        with mock.patch("os.fsync") as written:
            pd.testing.assert_frame_equal(rows(model, run, "new"), expected, atol=1e-4)
        assert written.called == (RANK == 0)
    with (
        pytest.raises(cm.CredmechError, match="needs all processes"),
        open_run(folder, "sweep", model.describe()) as run,
    ):
        run.once(lambda: cm.score(model, "a", CITIES))


@case
def a_study_in_bf16_measures_its_noise_floor(folder):
    model = ModelChoice(str(checkpoint("llama")), dtype="bfloat16", tensor_parallel=True).load()
    materials = brand.paper_materials().first(3).in_medium("text")
    options = {"materials": materials, "quick": True, "min_mass": 0, "only": "pages"}
    assert 0 < brand.run_study(model, folder, **options).floor.value < 1


@case
def what_cannot_be_gathered_is_refused(folder):
    for family, config, message in [
        ("llama", {"tp_plan": {"model.layers.*.mlp": "all_reduce"}}, "style 'all_reduce'"),
        ("llama", {"fsdp_size": 2}, "FSDP"),
        ("gemma4", {"tp_size": 2}, "sharded weight outside its layer"),
        ("gpt2", {"tp_size": 2}, "has no `tp_plan`"),
    ]:
        with pytest.raises(cm.CredmechError, match=message):
            cm.load(checkpoint(family), distributed_config=config)
    linear = sharded("llama").hf.model.layers[0].mlp.up_proj
    replaced = mock.patch.object(linear, "forward", lambda x, own=linear.forward: 2 * own(x))
    with replaced, pytest.raises(cm.CredmechError, match="was replaced"):
        cm.score(sharded("llama"), "a", CITIES)


if __name__ == "__main__":
    top, failures = Path(sys.argv[1]), {}
    torch.manual_seed(RANK)
    for name, function in CASES.items():
        try:
            failures[name] = function(top / name)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (top / f"failures-{RANK}.json").write_text(json.dumps(failures))
