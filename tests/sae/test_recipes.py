import runpy
import tomllib
from pathlib import Path

import pytest
from PIL import Image

import credmech as cm
from tests.sae.data import sentences, tiny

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
