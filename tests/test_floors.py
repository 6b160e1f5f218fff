"""Imports point down only, and the heavy libraries load only where they are used."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "credmech"
FLOORS = [
    {"errors", "arguments", "results", "stats", "plots", "report", "store"},
    {"prompts", "positions", "sites", "edits", "readouts", "readings", "overlays", "model"},
    {"engine"},
    {"scoring", "generation", "activations"},
    {"attending", "patching", "circuits", "directions", "probes", "sae", "checking", "saved"},
    {"study"},
    {"studies"},
    {"cli", "__main__"},
]
FLOOR = {name: height for height, names in enumerate(FLOORS) for name in names}
PLAIN_DATA = ("credmech.activations.values.", "credmech.model.origin.")
"""They hold no model code, and say what a cache holds and which model it came from."""
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_a_module_imports_nothing_from_above(path):
    tree = ast.parse(path.read_text("utf-8"))
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    ours = [name.split(".") for name in imported(ast.walk(tree)) if name.startswith("credmech")]
    # The package's own names reach up to the primitives.
    heights = {".".join(parts): FLOOR.get(parts[1], 0) if parts[1:] else 4 for parts in ours}
    above = [name for name, height in heights.items() if height > FLOOR[own]]
    assert [name for name in above if not name.startswith(PLAIN_DATA)] == []
    if own == "studies":
        assert [parts for parts in ours if parts[1:2] == ["engine"]] == []
    assert not [n for n in imported(tree.body) if n.startswith(("sae_lens", "transformer_lens"))]


def test_the_command_line_starts_without_torch_or_pandas():
    script = (
        "import sys, credmech.cli; print({'torch', 'pandas', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
