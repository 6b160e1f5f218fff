"""The contracts in pyproject.toml hold, and the heavy libraries load only where they are used."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EVERY_MODULE = """
import importlib, pkgutil, credmech
for module in pkgutil.walk_packages(credmech.__path__, "credmech."):
    if module.name != "credmech.__main__":
        importlib.import_module(module.name)
"""


def test_imports_point_down_and_form_no_cycle():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    linted = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


@pytest.mark.parametrize(
    ("imports", "heavy"),
    [
        ("import credmech.cli", {"torch", "pandas", "transformers"}),
        pytest.param(EVERY_MODULE, {"sae_lens", "transformer_lens"}, marks=pytest.mark.slow),
    ],
    ids=["the command line", "every module"],
)
def test_heavy_libraries_are_not_imported_up_front(imports, heavy):
    script = f"{imports}\nimport sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert heavy.isdisjoint(loaded)
