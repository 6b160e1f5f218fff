"""`train_sae` on pretend GPUs, and the choice of a device."""

import pytest
import torch

import credmech as cm
from credmech.sae.training.trainer import Trainer
from tests.devices import pretend
from tests.devices.machines import MACHINES
from tests.sae.data import foreign, planted, sentences
from tests.support import shared

SMALL = {"k": 4, "expansion": 8, "batch_size": 64, "steps": 16, "dead_after": 128}
X = planted(600, directions=32, d=16)[0]


@pytest.fixture
def devices(monkeypatch):
    """The device of each step taken."""
    seen, step = [], Trainer.step

    def watched(trainer, x, *rest):
        seen.append(str(x.device))
        return step(trainer, x, *rest)

    monkeypatch.setattr(Trainer, "step", watched)
    return seen


@pytest.fixture
def torch_version(monkeypatch):
    return lambda name: monkeypatch.setattr(torch, "__version__", type(torch.__version__)(name))


@pytest.mark.parametrize("name", MACHINES)
def test_it_trains_on_the_gpu_by_default_and_returns_the_cpus_sae(name, devices, torch_version):
    machine, expected = MACHINES[name], cm.train_sae(X, device="cpu", **SMALL)
    torch_version("2.10.0")
    devices.clear()
    with machine.pretend():
        found = cm.train_sae(X.to(machine.devices[-1]), **SMALL)
        assert {p.device.type for p in found.parameters()} == {found.cfg.device} == {"cpu"}
    assert set(devices) == {machine.devices[0]}
    ours, theirs = found.cfg.metadata, expected.cfg.metadata
    if name in ("one_gpu", "two_gpus"):  # These multiply in bfloat16.
        assert ours.held_out["fvu"] == pytest.approx(theirs.held_out["fvu"], rel=0.1)
        assert not torch.allclose(found.W_dec, expected.W_dec, atol=1e-4)
    else:
        torch.testing.assert_close(found.state_dict(), expected.state_dict())
        assert ours.dead == theirs.dead > 0


@pytest.mark.parametrize("name", ["two_gpus", "apple"])
def test_a_stopped_run_resumes_there_to_the_same_sae(name, tmp_path, monkeypatch, torch_version):
    machine, step = MACHINES[name], Trainer.step
    options = {**SMALL, "device": machine.devices[-1]}

    def stopping(trainer, *arguments):
        if trainer.steps == 10:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    torch_version("2.10.0")
    with machine.pretend():
        unbroken = cm.train_sae(X, **options)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "step", stopping)
            cm.train_sae(X, out=tmp_path, checkpoint_every=8, **options)
        assert len(list(tmp_path.glob("checkpoint-*"))) == 1
        resumed = cm.train_sae(X, out=tmp_path, **options)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_torch_that_cannot_train_on_apples_gpu_takes_the_cpu(devices, torch_version):
    torch_version("2.9.1")
    with pretend.mps():
        cm.train_sae(X, **SMALL)
        with pytest.raises(cm.CredmechError, match=r"torch 2\.10 or later, and this is 2\.9\.1"):
            cm.train_sae(X, device="mps", **SMALL)
    assert set(devices) == {"cpu"}


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_named_before_any_work(device, tmp_path):
    cm.save_sae(foreign(4), tmp_path / "sae")
    for call in (
        lambda: cm.train_sae(X, out=tmp_path / "run", device=device, **SMALL),
        lambda: cm.train_layers(shared("gpt2"), sentences(8), tmp_path / "run", device=device),
        lambda: cm.load_sae(tmp_path / "sae", device=device),
    ):
        with pytest.raises(cm.CredmechError, match=f"Cannot use the device '{device}'"):
            call()
    assert not (tmp_path / "run").exists()
