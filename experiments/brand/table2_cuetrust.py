"""Table 2: the Source-Override Index of five cues, with the paper's exemplars.

    python experiments/brand/table2_cuetrust.py Qwen/Qwen2.5-VL-7B-Instruct --load-in-4bit

Run it once for each model with the same folder, and each adds its row.
"""

from pathlib import Path

import typer

from credmech.cli.materials import MaterialsChoice, materials_options
from credmech.cli.options import ModelChoice, model_command
from credmech.store.tables import write_csv
from credmech.studies.brand.cuetrust import cue_set, run_cuetrust
from credmech.studies.brand.cuetrust.report import beta_figure, beta_table, soi_table


@model_command
@materials_options
def main(
    model: ModelChoice,
    materials: MaterialsChoice,
    out: Path = Path("runs/cuetrust"),
    quick: bool = False,
    min_mass: float = 0.01,
) -> None:
    """Write table2.csv, and this model's signed betas as table2-betas.html."""
    stimuli = cue_set(materials.load(), paper_exemplars=True)
    loaded = model.load(cheapest_images=quick)
    matrix = run_cuetrust(loaded, out, stimuli, min_mass=min_mass)

    write_csv(soi_table(matrix), out / "table2.csv")
    beta_figure(matrix, loaded.name).write_html(out / "table2-betas.html")
    print(beta_table(matrix).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
