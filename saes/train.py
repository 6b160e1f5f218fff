"""Train an SAE for each layer and seed from a recipe, and write a report on them.

    python saes/train.py saes/smolvlm-256m.toml

A recipe's [model] goes to `cm.load`, [data] to `cm.Source` and [train] to `cm.train_layers`.
The same command resumes, and skips what is done.
"""

from pathlib import Path

import typer

import credmech as cm
from credmech.sae.training.recipes import read_recipe
from credmech.store.processes import is_main

WEIGHTS = Path(__file__).parent / "weights"


def main(recipe: Path, data: str | None = None, out: Path | None = None) -> None:
    """Follow RECIPE, on --data instead of its own, into --out or saes/weights/<its name>."""
    config = read_recipe(recipe)
    if not data and "data" not in config["data"]:
        raise cm.CredmechError(f"{recipe} names no data: give it under [data], or as --data.")
    source = cm.Source(**config["data"] | ({"data": data} if data else {}))
    answers = config["train"].pop("answers", None)
    out = out or WEIGHTS / recipe.stem
    table = cm.train_layers(
        cm.load(config["model"].pop("name"), **config["model"]),
        source,
        out,
        readout=answers and cm.LogitDiff(*answers),
        **config["train"],
    )
    if is_main():
        print(table.drop(columns="site").to_string(index=False, float_format="{:.3f}".format))
        print("Report:", out / "report.html")


if __name__ == "__main__":
    typer.run(main)
