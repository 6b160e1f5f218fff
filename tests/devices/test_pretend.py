"""The pretend GPUs refuse what torch refuses, and allow what it allows."""

import numpy as np
import pytest
import torch
from torch import ones
from torch.nn.functional import embedding_bag
from transformers.utils import is_torch_cuda_available

from tests.devices import pretend


def gpu(*shape, n=0, dtype=None):
    return ones(shape, device=f"cuda:{n}", dtype=dtype)


def indices(device):
    return torch.tensor([0, 1], device=device)


REFUSED = {
    "with the CPU": (lambda: gpu(2) + ones(2), "same device"),
    "with another GPU": (lambda: gpu(2) @ gpu(2, n=1), "same device"),
    "another GPU's scalar": (lambda: gpu(2) * gpu(n=1), "same device"),
    "a view": (lambda: gpu(2, 2).T[0].detach() + ones(2), "same device"),
    "a keyword": (lambda: torch.add(gpu(2), other=ones(2)), "same device"),
    "a list": (lambda: torch.cat([ones(2), gpu(2)]), "same device"),
    "stacked scalars": (lambda: torch.stack([ones(()), gpu()]), "same device"),
    "into a CPU scalar": (lambda: ones(()).add_(gpu()), "same device"),
    "a module": (lambda: torch.nn.Linear(2, 2).cuda()(ones(2)), "same device"),
    "gather": (lambda: gpu(2).gather(0, indices("cpu")), "same device"),
    "a GPU's indices": (lambda: ones(2)[indices("cuda")], "indices should be"),
    "another GPU's indices": (lambda: gpu(2)[indices("cuda:1")], "indices should be"),
    "scattered values": (lambda: gpu(2).__setitem__([0, 1], ones(2)), "same device"),
    "numpy": (lambda: gpu(2).numpy(), "to numpy"),
    "asarray": (lambda: np.asarray(gpu(2)), "to numpy"),
    "a CPU generator": (lambda: gpu(2).normal_(generator=torch.Generator()), "for generator"),
    "drawn with one": (
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
        "for generator",
    ),
    "pinning": (lambda: gpu(2).pin_memory(), "cannot pin"),
    "made pinned": (lambda: ones(2, device="cuda", pin_memory=True), "cannot pin"),
    "integer products": (lambda: indices("cuda") @ indices("cuda")[:, None], "not implemented"),
    "a third GPU": (lambda: gpu(2, n=2), "invalid device"),
    "Apple's": (lambda: ones(2).to("mps"), "invalid device"),
}
ALLOWED = {
    "a CPU scalar": (lambda: ones(()) * gpu(2, n=1), "cuda:1"),
    "CPU indices": (lambda: gpu(2)[indices("cpu")], "cuda:0"),
    "copy_": (lambda: ones(2).copy_(gpu(2)), "cpu"),
    "cpu": (lambda: gpu(2).cpu(), "cpu"),
    "to a tensor": (lambda: ones(2).to(gpu(2, n=1)), "cuda:1"),
    "to a number": (lambda: ones(2).to(1), "cuda:1"),
    "to a dtype": (lambda: gpu(2).to(torch.float64), "cuda:0"),
    "like": (lambda: torch.zeros_like(gpu(2)), "cuda:0"),
    "like, elsewhere": (lambda: torch.zeros_like(gpu(2), device="cpu"), "cpu"),
    "new_tensor": (lambda: gpu(2).new_tensor([1.0]), "cuda:0"),
    "as_tensor": (lambda: torch.as_tensor(gpu(2)), "cuda:0"),
    "as_tensor, elsewhere": (lambda: torch.as_tensor(gpu(2), device="cpu"), "cpu"),
    "of scalars": (lambda: torch.tensor([gpu(), gpu()]), "cpu"),
    "vmap": (lambda: torch.vmap(lambda row: row + gpu(2))(gpu(3, 2)), "cuda:0"),
    "several results": (lambda: gpu(2).topk(1).indices, "cuda:0"),
    "pinning": (lambda: ones(2).pin_memory(), "cpu"),
}
REFUSED_ON_MPS = {
    "double": (lambda x: x.double(), "float64"),
    "a sum": (lambda x: x.sum(dtype=torch.float64), "float64"),
    "made so": (lambda x: ones(2, dtype=torch.float64, device="mps"), "float64"),
    "moved there": (lambda x: torch.from_numpy(np.ones(2)).to("mps"), "float64"),
    "on the way out": (lambda x: x.to("cpu", torch.float64), "float64"),
    "out_dtype": (lambda x: torch.mm(x, x, out_dtype=torch.float32), "not implemented"),
    "eig": (torch.linalg.eig, "not implemented"),
    "int64 minima": (
        lambda x: x.long().scatter_reduce(0, x.long(), x.long(), "amin"),
        "not implemented",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_cuda_refuses(case):
    action, message = REFUSED[case]
    with pretend.cuda(count=2), pytest.raises((RuntimeError, TypeError), match=message):
        action()


@pytest.mark.parametrize("case", ALLOWED)
def test_cuda_allows(case):
    action, device = ALLOWED[case]
    with pretend.cuda(count=2):
        found = action()
        assert (str(found.device), found.is_cuda) == (device, device != "cpu")


@pytest.mark.parametrize("case", REFUSED_ON_MPS)
def test_mps_refuses(case):
    action, message = REFUSED_ON_MPS[case]
    with pretend.mps(), pytest.raises((RuntimeError, TypeError), match=message):
        action(ones(2, 2, device="mps"))


def test_mps_has_the_kernels_of_the_installed_torch(monkeypatch):
    with pretend.mps():
        arguments = indices("mps")[None], ones(2, 3, device="mps")
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))
        assert embedding_bag(*arguments).is_mps
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
        with pytest.raises(NotImplementedError):
            embedding_bag(*arguments)


def test_bf16_products_give_fp32_only_from_capability_8():
    def product(dtype):
        return torch.mm(gpu(1, 257, dtype=dtype), gpu(257, 1, dtype=dtype), out_dtype=torch.float32)

    with pretend.cuda(capability=8):
        assert product(torch.bfloat16).item() == 257
    with pretend.cuda(capability=7):
        assert product(torch.float16).item() == 257
        with pytest.raises(RuntimeError, match="compute capability 8"):
            product(torch.bfloat16)


def test_moving_copies_and_leaves_the_original():
    with pretend.cuda():
        original = ones(2)
        for moved in (original.cuda(), torch.as_tensor(original, device="cuda")):
            moved += 1
            assert moved.is_cuda and original.is_cpu and original.tolist() == [1, 1]


def test_a_gradient_lies_with_its_tensor():
    with pretend.cuda(count=2):
        x, seen = gpu(2).requires_grad_(), []
        moved = x.to("cuda:1")
        moved.register_hook(lambda gradient: seen.append((2 * gradient).device))
        (direct,) = torch.autograd.grad(moved.sum(), x)
        moved.sum().backward()
        assert direct.device == x.grad.device == x.device and seen == [moved.device] * 2


def test_the_machine_is_as_described_and_gone_afterwards():
    def machine():
        return torch.cuda.device_count(), is_torch_cuda_available(), torch.mps.is_available()

    real = machine()
    with pretend.cuda(count=3, memory=100):
        assert machine()[:2] == (3, True) and torch.cuda.mem_get_info(2) == (100, 100)
        left = gpu(2)
    with pretend.mps(memory=100):
        assert machine() == (0, False, True) and torch.mps.recommended_max_memory() == 100
    assert machine() == real and left.device.type == "cpu"
