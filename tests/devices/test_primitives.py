"""Every primitive on pretend GPUs. This tests our code against a device's rules, not kernels."""

import inspect
import re
import tempfile
from functools import cache
from pathlib import Path

import pytest

import credmech as cm
from credmech.engine.verify.checked import checked_on
from tests.devices import uses
from tests.devices.machines import MACHINES, leaves, require_equal

pytestmark = pytest.mark.slow

FAMILY = "qwen2_5_vl"
EXEMPT = {
    "cm.cheapest_image_settings": "reads a processor's settings",
    "cm.plot_by_depth": "draws results, which lie on the CPU",
    "cm.without_adapters": "switches adapters, and moves no tensor",
    "cm.train_sae": "test_sae_training.py has it, since a GPU trains in other precision",
    **dict.fromkeys(
        ["model.opaque", "model.require", "model.sites"], "compares modules, names and widths"
    ),
    **dict.fromkeys(
        ["model.positions", "model.spell", "model.spell_text", "model.tokens"], "only tokenizes"
    ),
}


@cache
def outcome(machine, use, family=FAMILY):
    model = machine.model(family)
    with machine.pretend(), tempfile.TemporaryDirectory() as folder:
        found = leaves(uses.USES[use](uses.Lab(model, Path(folder))))
        assert not checked_on(model).refused
        return found


@pytest.mark.filterwarnings("ignore:transfer is undefined")
# Two GPUs ask all that one does in fp32, and "capability_7" is a single one.
@pytest.mark.parametrize("name", [name for name in MACHINES if name != "one_gpu"])
@pytest.mark.parametrize("use", uses.USES)
def test_results_lie_on_the_cpu_and_equal_its_own(use, name):
    machine = MACHINES[name]
    require_equal(outcome(machine, use), outcome(machine.on_cpu, use), machine.dtype)


def test_every_public_function_is_used_or_exempt():
    public = {f"cm.{name}" for name in cm.__all__ if inspect.isfunction(getattr(cm, name))}
    methods = inspect.getmembers(cm.Model, inspect.isfunction)
    public |= {f"model.{name}" for name, _ in methods if not name.startswith("_")}
    used = set(re.findall(r"\b((?:cm|model)\.\w+)\(", inspect.getsource(uses)))
    assert public - used == set(EXEMPT), "Call it in uses.py, or say in EXEMPT why not."
