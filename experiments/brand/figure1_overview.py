"""Figure 1: the findings on one page. Its CueTrust panel is table2_cuetrust.py.

    python experiments/brand/figure1_overview.py Qwen/Qwen2.5-VL-7B-Instruct --load-in-4bit

The folder is that of `credmech brand`: rows that are in it already are not measured again.
"""

from pathlib import Path

import typer

from credmech.cli.materials import MaterialsChoice, materials_options
from credmech.cli.options import ModelChoice, model_command
from credmech.report import Figure, write_report
from credmech.studies.brand import figures, run_study
from credmech.studies.brand.chain.sections import override, steering
from credmech.studies.brand.report import findings


@model_command
@materials_options
def main(
    model: ModelChoice,
    materials: MaterialsChoice,
    out: Path = Path("runs/brand"),
    layer: int | None = None,
    min_mass: float = 0.01,
) -> None:
    """Write figure1.html."""
    chosen = materials.load()
    results = run_study(model.load(), out, materials=chosen, layer=layer, min_mass=min_mass)

    blocks = findings(results)
    if "override" in results.rows:
        blocks.append(Figure(override.beta_figure(results), "The brand against the content."))
    blocks.append(Figure(figures.regression_figure(results.rows["probes"]), "The probe by layer."))
    blocks.append(Figure(figures.shift_figure(results.curves), "Patching the last token."))
    if "steering" in results.rows:
        blocks.append(Figure(steering.gap_figure(results, "every page"), "Steering every page."))
    write_report(out / "figure1.html", "The brand prior at a glance", blocks)


if __name__ == "__main__":
    typer.run(main)
