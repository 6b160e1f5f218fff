import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import credmech as cm
from tests.recipes import run_recipe
from tests.sae.data import sentences, tiny

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[2] / "saes"
STAND_INS = {"smolvlm-256m": "smolvlm", "smollm2-135m": "llama", "qwen2.5-vl-7b": "qwen2_5_vl"}
STAND_INS["smolvlm-256m-encoder"] = "smolvlm"


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_each_recipe_runs_on_a_tiny_model_of_its_family(recipe, tmp_path, monkeypatch):
    model, config = tiny(STAND_INS[recipe.stem]), tomllib.loads(recipe.read_text())
    for shade in range(6):
        Image.new("RGB", (56, 56), (40 * shade, 0, 0)).save(tmp_path / f"{shade}.png")
    (tmp_path / "text.txt").write_text("\n".join(sentences(60)))
    train_layers = cm.train_layers

    def briefly(*args, site="resid_post", layers=None, **options):
        kind = site if site.startswith("vision.") else "resid_post"
        return train_layers(*args, kind, layers=1, steps=3, **options)

    monkeypatch.setattr(cm, "load", lambda name, **options: model)
    monkeypatch.setattr(cm, "train_layers", briefly)
    data = tmp_path if model.sees_images else tmp_path / "text.txt"
    runpy.run_path(str(RECIPES / "train.py"))["main"](recipe, str(data), tmp_path / "out")

    saes = [cm.load_sae(folder) for folder in (tmp_path / "out").glob("*blocks.1.*/seed-*")]
    assert len(saes) == config["train"].get("seeds", 1)
    assert (saes[0].cfg.k, saes[0].cfg.d_sae) == (32, 8 * saes[0].cfg.d_in)


def test_the_colour_features_are_found_on_drawn_shapes_and_clamped(tmp_path, monkeypatch):
    runpy.run_path(str(RECIPES / "draw_shapes.py"))["main"](tmp_path / "shapes", 4)
    model = cm.load(tiny("smolvlm").name, processor_kwargs={"do_image_splitting": False})
    site, out = "vision.blocks.0.hook_resid_post", tmp_path / "out"
    cm.train_layers(model, tmp_path / "shapes", out, site, k=4, expansion=1, steps=3, only="train")
    side = round(cm.open_store(out / "activations").starts[1] ** 0.5)
    monkeypatch.setattr("sys.argv", ["colour_features.py", str(out)])
    monkeypatch.setattr(cm, "Region", lambda mask: "image")  # A shape can miss such large patches.
    given = {"MODEL": repr(model.name), "SITE": repr(site), "GRID": side, "CHOOSING": range(4)}

    found = run_recipe("examples/colour_features", **given, COVERED=0.1, STRENGTHS=(4,))

    assert len(found["answers"]) == 7 * 8 and found["truth"].any()
    acts, truth = found["acts"].numpy(), found["truth"].numpy()
    varies = np.flatnonzero(acts.std(0) * truth.std(0))
    expected = [np.corrcoef(acts[:, n], truth[:, n])[0, 1] for n in varies]
    assert len(varies) and found["table"]["r"].iloc[varies].tolist() == pytest.approx(
        expected, 0.02
    )
