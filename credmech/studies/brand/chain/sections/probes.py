"""Probes by layer: the paper's Figure 9."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, NotRun, Paragraph
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import DESIGNS, LAYER
from credmech.studies.brand.chain.stages.probes import chosen_r2

_MEASURES = {
    "accuracy": "tier, known outlets",
    "control_accuracy": "control task",
    "new_group_accuracy": "tier, new outlets",
    "selectivity": "selectivity",
}


def regression_figure(probes: pd.DataFrame) -> go.Figure:
    """Held-out R² by layer under each design. R² has no floor, so the axis stops at -1."""
    table = probes[probes["measure"] == "r2"]
    figure = plots.curves(
        table.assign(design=table["design"].map(DESIGNS)),
        *("layer", "value", "design", "low", "high"),
        x_title=LAYER,
        y_title="R² on held-out outlets",
        reference=0,
    )
    return figure.update_yaxes(range=[-1.05, 1.05])


def classifier_figure(probes: pd.DataFrame, design: str) -> go.Figure:
    """The tier classifier and its control task by layer, under the design "ours" or "paper"."""
    table = probes[(probes["design"] == design) & (probes["measure"] != "r2")]
    return plots.curves(
        table.assign(measure=table["measure"].map(_MEASURES)),
        *("layer", "value", "measure", "low", "high"),
        x_title=LAYER,
        y_title="held-out accuracy",
        reference=0.5,
    )


def blocks(results: Results) -> list[Block]:
    """The section."""
    probes, choices, words = results.rows["probes"], results.rows["probe_choice"], results.words
    blocks: list[Block] = [
        Paragraph(
            "A probe is a linear model fitted to one layer's state at the prompt's last token. It "
            "shows what is present there, not what the model uses. The regression probe predicts "
            "credibility for an outlet that it was not fitted on: R² is 1 if it is perfect, and 0 "
            "or less if it does no better than the mean. In our design it must predict what the "
            f"{words.masthead} adds, so that recognising the article or the {words.skin} earns "
            "nothing. The last layers score well by construction, since the answer is read from "
            "them."
        ),
    ]
    if folds := results.notes.get("probe_folds"):
        narrowed = (
            f" The probes read each state's {folds['components']} leading principal components, "
            "the directions in which it varies most, which are found without any score or tier."
        )
        held_out = f"The outlets are held out in {folds['folds']} random groups, not one by one."
        blocks.append(Paragraph(held_out + (narrowed if folds["components"] else "")))
    if choices.empty:
        why = f"the {words.masthead} does not move the score."
        blocks.append(NotRun("The regression probe", why))
    else:
        paper = probes.query("design == 'paper' and measure == 'r2'").nlargest(1, "value")
        blocks += [
            Paragraph(
                "With each outlet's layer chosen on the other outlets "
                f"({', '.join(map(str, sorted(choices['layer'].unique())))}), R² is "
                f"{chosen_r2(choices):.2f}. "
                + "".join(
                    f"The paper's design reports the curve's own peak: {peak.value:.2f} at layer "
                    f"{peak.layer}. "
                    for peak in paper.itertuples()
                )
                + f"The paper's value is {published.PROBE_R2} at layer {published.PROBE_LAYER} of "
                f"0 to {published.N_LAYERS - 1} (its L{published.PROBE_LAYER + 1})."
            ),
            Figure(
                regression_figure(probes), "The regression probe by layer.", "figure9-regression"
            ),
        ]
    blocks += [
        Paragraph(
            "A second probe tells the high tier from the low. It can do so by recognising names, "
            "so a control task gives the outlets arbitrary tiers; selectivity is the true task's "
            "accuracy minus the control's. Only accuracy on new outlets, held out from both "
            "tiers alike, shows that the tier itself is there. Guessing scores 0.5. The paper's "
            "values are an accuracy of 1.0 at every "
            f"layer and {published.CONTROL_ACCURACY} on the control task."
        ),
        Figure(
            classifier_figure(probes, "ours"), "The tier probe in our design.", "figure9-tier-ours"
        ),
    ]
    if (probes["design"] == "paper").any():
        caption = (
            "The tier probe in the paper's design, where the skin alone gives the tier away. One "
            "curve hides the other where both are perfect."
        )
        blocks.append(Figure(classifier_figure(probes, "paper"), caption, "figure9-tier-paper"))
    return blocks
