"""Where the SAE tools work on pretend GPUs, with an SAE that lies on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import credmech as cm
from tests.devices import pretend
from tests.devices.machines import MACHINES, leaves, require_equal
from tests.sae.data import foreign, sentences

D_SAE, YES_NO = 1000, cm.LogitDiff("Yes", "No")
X = torch.randn(40, 6, 16, generator=torch.Generator().manual_seed(0))
KINDS = {
    "topk": {},
    "jumprelu": {"architecture": "jumprelu", "normalize_activations": "layer_norm"},
}
TOOLS = {
    "evaluate_sae": lambda sae, **where: cm.evaluate_sae(sae, X, **where),
    "rank_features": lambda sae, **where: cm.rank_features(sae, X, X[:, 1, 0], top=3, **where),
    "rank_pooled": lambda sae, **where: cm.rank_features(sae, X[:, 0], X[:, 0, 0], top=3, **where),
    "top_examples": lambda sae, **where: cm.top_examples(sae, X, n=2, **where),
    "some_examples": lambda sae, **where: cm.top_examples(sae, X, [7, 2, 900], **where),
    "feature_stability": lambda sae, **where: cm.feature_stability([sae, sae], **where),
}
EDITS = {
    "splice": lambda model, sae: cm.score(model, sentences(4), YES_NO, [cm.splice(sae)]),
    "clamp": lambda model, sae: cm.score(model, sentences(4), YES_NO, [cm.clamp(sae, {3: 2.0})]),
    "feature_effects": lambda model, sae: cm.feature_effects(model, sae, sentences(4), YES_NO, 2),
}


class Watch(TorchFunctionMode):
    """The devices of products with a value for each feature, and the host's matrices of those."""

    def __init__(self):
        super().__init__()
        self.products, self.on_host = set(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == D_SAE:
            if function.__name__ in ("linear", "matmul", "__matmul__", "addmm"):
                self.products.add(result.device.type)
            if function.__name__ in ("cpu", "to") and result.is_cpu and not args[0].is_cpu:
                self.on_host.append(len(result))
        return result


@pytest.fixture(autouse=True)
def _with_the_kernels_of_a_recent_torch(monkeypatch):
    monkeypatch.setattr(
        torch, "__version__", max(torch.__version__, type(torch.__version__)("2.10.0"))
    )


@pytest.mark.parametrize("name", ["one_gpu", "apple"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_works_on_the_gpu_and_gives_the_cpus_result(tool, kind, name):
    machine, sae = MACHINES[name], foreign(16, d_sae=D_SAE, **KINDS[kind])
    expected = leaves(TOOLS[tool](sae, device="cpu"))
    with machine.pretend():
        with Watch() as watch:
            result = TOOLS[tool](sae)
        require_equal(leaves(result), expected, "float32")
        assert sae.encode(X[0]).is_cpu
    assert watch.products == {torch.device(machine.devices[0]).type}
    assert not watch.on_host


@pytest.mark.parametrize("name", ["two_gpus", "apple"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("use", EDITS)
def test_an_edit_works_where_the_model_is(use, kind, name):
    machine = MACHINES[name]
    model, on_cpu = machine.model("llama"), machine.on_cpu.model("llama")
    sae = foreign(model.d_model, d_sae=D_SAE, **KINDS[kind])
    expected = leaves(EDITS[use](on_cpu, sae))
    with machine.pretend():
        with Watch() as watch:
            result = EDITS[use](model, sae)
        require_equal(leaves(result), expected, "float32")
        assert sae.W_dec.is_cpu
    assert watch.products == {torch.device(machine.devices[0]).type}
    assert set(watch.on_host) <= {4}  # The screen's four sums over tokens.


@pytest.mark.parametrize("tool", TOOLS)
def test_it_stays_on_the_cpu_if_told_to_or_if_the_gpu_is_full(tool, caplog):
    sae = foreign(16, d_sae=D_SAE)
    with pretend.cuda(), Watch() as told:
        TOOLS[tool](sae, device="cpu")
    assert "free memory" not in caplog.text
    with pretend.cuda(memory=2**20), Watch() as full:
        TOOLS[tool](sae)
    assert told.products == full.products == {"cpu"}
    assert "too little free memory" in caplog.text


def test_a_16_bit_sae_keeps_its_dtype():
    sae = foreign(16, d_sae=D_SAE).to(torch.bfloat16)
    expected = cm.evaluate_sae(sae, X, device="cpu")
    with pretend.cuda():
        assert cm.evaluate_sae(sae, X).fvu == expected.fvu


def test_an_sae_that_a_copy_would_differ_from_is_used_where_it_lies():
    hooked, narrowed = foreign(16, d_sae=D_SAE), foreign(16, d_sae=D_SAE)
    hooked.hook_sae_acts_post.register_forward_hook(lambda *args: 0 * args[-1])
    narrowed.activation_fn.k = 2
    with pretend.cuda():
        assert [cm.evaluate_sae(sae, X).l0 for sae in (hooked, narrowed)] == [0, 2]
        with pytest.raises(cm.CredmechError, match=r"sae\.to\('cuda:0'\)"):
            cm.evaluate_sae(hooked, X, device="cuda")
