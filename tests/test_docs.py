"""The manual's examples run, and its links lead somewhere."""

import ast
import re
import runpy
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from plotly.graph_objects import Figure

import credmech as cm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = sorted((ROOT / "docs" / "guide").glob("*.md"))
METHODS = ROOT / "docs" / "vlm-methods.md"
CHAT_METHODS, TUTORIAL = ROOT / "docs" / "chat-methods.md", ROOT / "docs" / "behaviour.md"
CHECKED = (METHODS, CHAT_METHODS, TUTORIAL)
pytestmark = pytest.mark.usefixtures("loads_shared")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_examples(page):
    namespace = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in CHECKED], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize(("page", "count", "n_lines"), [(METHODS, 7, 15), (CHAT_METHODS, 4, 12)])
def test_each_method_takes_few_lines_and_no_hook(page, count, n_lines):
    _, *methods = examples(page)
    assert len(methods) == count
    for code in methods:
        assert len(code.splitlines()) <= n_lines, code
        assert not re.search(r"hooks?\(|\.hf\b|transform\(", code), code


@pytest.mark.slow
def test_the_vlm_methods_run_and_do_what_their_page_says():
    variables = run_examples(METHODS)
    variables["scope"].close()

    assert (variables["direct"].effect < -1).nonzero().flatten().tolist() == [21, 22, 23, 24, 25]
    assert len(set(variables["boosted"].table["text"])) == 3
    assert variables["lens"].table["p( red)"].max() < 0.001
    red = {name: float(variables["ablated"][name].exp()) for name in variables["ablations"]}
    assert red["wider"] < 0.1 < red["circle"] < 0.7 < 0.9 < min(red["square"], red["nothing"])
    circle, last = (trace.transfer for trace in variables["traces"].values())
    assert last[0] < 0.1 < 0.9 < circle[0] and circle[-1] < 0.3 < 0.9 < last[-1]
    green = {name: float(variables["steered"][name]) for name in variables["steering"]}
    assert green["greener"] - green["nothing"] > 5 > 1 > abs(green["random"] - green["nothing"])
    *earlier, itself = variables["back"].effect.abs()
    assert itself < 1e-4 < min(earlier)


@pytest.mark.slow
def test_the_chat_methods_run_and_do_what_their_page_says():
    variables = run_examples(CHAT_METHODS)
    clean, injected = variables["guarded"]["gated"].split(4)
    assert clean.max() < 1e-6 and injected.min() > 1e-4
    assert variables["scores"]["none"].mean() > variables["scores"]["no late attention"].mean()
    vlm, donor, recipient = variables["vlm"], variables["red"][1], variables["blue"][1]
    box, readout = cm.Region(variables["boxes"][1]), cm.LogitDiff("red", "blue")
    alone = cm.patch(vlm, donor, recipient, readout, at=box, layers=0)
    assert float(variables["traced"].patched[1, 0]) == pytest.approx(float(alone.patched), abs=1e-3)
    assert alone.effect > 1


@pytest.mark.slow
def test_the_tutorial_gives_the_table_that_it_shows():
    variables = run_examples(TUTORIAL)
    result, page = variables["result"], TUTORIAL.read_text("utf-8")
    for name, scores, damage in zip(result, result.scores, variables["damage"], strict=True):
        n_apologies, shown = re.search(rf"\| {name} \| (\d+) \| ([\d.]+) \|", page).groups()
        assert (scores.sum(), damage) == (int(n_apologies), pytest.approx(float(shown), abs=1e-3))
    assert (result.means["change_high"][1:] > 0).all()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_to_files_and_headings_resolve(page):
    broken = []
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((file, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_each_page_of_the_guide_links_to_the_next():
    for page, following in pairwise(GUIDE):
        assert page.read_text("utf-8").endswith(f"({following.name})\n")


@pytest.fixture
def make_api():
    return runpy.run_path(str(ROOT / "docs" / "make_api.py"))


def test_every_public_name_has_one_topic(make_api):
    listed = [name for names in make_api["topics"]().values() for name in names]
    assert sorted(listed) == sorted(make_api["PUBLIC"])


def test_the_guide_shows_every_core_name(make_api):
    core = " ".join(make_api["CORE"].values())
    guide = "".join(page.read_text("utf-8") for page in GUIDE)
    assert [name for name in core.split() if f"cm.{name}(" not in guide] == []


def test_the_api_reference_is_that_of_the_docstrings(make_api):
    assert make_api["PAGE"].read_text("utf-8") == make_api["reference"](), "run docs/make_api.py"


@pytest.mark.slow
def test_the_tour_runs_and_shows_results_as_a_figure_and_a_table(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    (cell,) = [cell for cell in notebook.cells if "cm.patch(" in cell.source]
    # plotly 5 first shows a script that loads it.
    *_, figure, table = (output.data for output in cell.outputs if "data" in output)
    assert "application/vnd.plotly.v1+json" in figure
    assert "<table" in table["text/html"]
    assert (tmp_path / "patching.pdf").read_bytes().startswith(b"%PDF")


def run_cells(path):
    """A notebook's variables, and what its cells show. The tour alone pays for a kernel."""
    namespace, shown = {"__name__": "__main__"}, []
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            code = ast.parse(cell.source)
            last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else None
            exec(compile(code, str(path), "exec"), namespace)
            if last is not None:
                shown.append(eval(compile(ast.Expression(last), str(path), "eval"), namespace))
    return namespace, shown


@pytest.mark.slow
def test_the_vlm_tutorial_finds_heads_that_look_at_the_circle_and_are_needed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables, shown = run_cells(ROOT / "docs" / "vlm.ipynb")

    assert variables["answers"] == [" red", " green", " purple", " blue", " yellow", " orange"]
    # The text names these.
    assert (variables["layer"], variables["heads"]) == (23, [2, 0, 1])
    assert variables["knockout"].effect.argmin() == 23

    # [image, head, row, column]. A token is 64 pixels wide, so the drawing says where shapes lie.
    attention = [weights[0, variables["heads"]].tolist() for weights in variables["looks"].weights]
    attention = np.reshape(attention, (2, 3, 8, 8))
    circle, square = attention[..., 4:7, 4:7].sum((2, 3)), attention[..., 1:4, 1:4].sum((2, 3))
    assert (circle > 0.4).all() and (circle > 2 * square).all()

    blocked = {name: variables["blocked"][name].exp() for name in variables["conditions"]}
    for control in ("nothing", "other heads, image", "chosen heads, square"):
        assert (blocked[control] > 0.7).all()
    assert (blocked["chosen heads, image"] < blocked["nothing"] / 2).all()
    assert (blocked["chosen heads, image"] < blocked["chosen heads, circle"]).all()

    assert variables["encoder"].transfer.tolist() == pytest.approx([0.90, 0.75, 0.59], abs=0.02)
    assert variables["lens"].table["p( red)"].max() < 1e-4
    assert len([output.to_json() for output in shown if isinstance(output, Figure)]) == 6
