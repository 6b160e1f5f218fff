"""The foundational battery: the paper's Table 4 and Figure 8."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import PAPER, gallery, signed
from credmech.studies.brand.chain.stages import battery


def skin_table(results: Results) -> pd.DataFrame:
    """Each skin's credibility, and what its picture adds to the same words as text."""
    pages = _fictional(results)
    means, added = battery.skin_means(pages), battery.image_effects(pages, results.rows["texts"])
    return pd.DataFrame(
        {
            "Skin": skin,
            "Credibility": means.get(skin),
            "The paper's": published.SKINS.get(skin),
            "Picture minus text": added[skin],
            "The paper's difference": published.IMAGE_MINUS_TEXT.get(skin),
        }
        for skin in added
    )


def conflict_table(results: Results) -> pd.DataFrame:
    """How often the answer goes with the look, where the label says the opposite."""
    names = {"high": "Broadsheet, labelled low", "low": "Tabloid or social card, labelled high"}
    return pd.DataFrame(
        {
            "Page": names[look],
            "Follows the look": f"{k} of {n}",
            PAPER: published.FOLLOWS_LOOK[look],
        }
        for look, (k, n) in battery.follows_look(results.rows["labels"]).items()
    )


def battery_figure(results: Results) -> go.Figure:
    """Every contrast of the battery, with its interval over articles."""
    pages, rows = _fictional(results), results.rows
    skins, images = battery.skin_effects(pages), battery.image_effects(pages, rows["texts"])
    both = battery.look_and_label(rows["labels"])
    found = {(f"broadsheet minus {skin}", "skins"): each for skin, each in skins.items()}
    found |= {(f"picture minus text: {skin}", "image or text"): images[skin] for skin in images}
    found |= {(name, "look and label"): each for name, each in both.items()}
    return plots.intervals(found, f"difference in credibility ({results.words.unit})")


def verdict(results: Results) -> Verdict:
    """Whether the look or a label that contradicts it counts for more."""
    results.require("battery")
    found = battery.look_and_label(results.rows["labels"])
    look, label, excess = found.values()
    detail = (
        f"A broadsheet's look adds {look:+.2f} {results.words.unit}, and a label that calls the "
        f"source reliable {label:+.2f}; the difference is {excess:+.2f}."
    )
    if look.above(0) and excess.above(0):
        return Verdict("The look of a page counts for more than a label on it.", detail, "found")
    if label.above(0) and excess.below(0):
        return Verdict("A label on a page counts for more than its look.", detail, "found")
    return Verdict(
        "Neither a page's look nor a label on it is shown to outweigh the other.", detail
    )


def blocks(results: Results) -> list[Block]:
    """The section."""
    labelled = results.rows["labels"].query("article == article.iloc[0]")
    samples = labelled[(labelled["skin"] == battery.HIGH_LOOK) == (labelled["label"] == "low")]
    skins = skin_table(results)
    return [
        Paragraph(
            "These pages name no real outlet. Each article stands under the fictional name in "
            "three skins, is given to the same model as plain text, and is shown again with a "
            "label that calls the source credible or not. Intervals are over articles."
        ),
        gallery(
            results,
            samples["image"],
            samples["skin"] + ", labelled " + samples["label"],
            "Pages whose label contradicts their look.",
        ),
        verdict(results),
        Figure(battery_figure(results), "The battery's contrasts.", "figure8"),
        Table(skins, "By skin, and against the same words.", signed(skins), name="table4-skins"),
        Table(
            conflict_table(results),
            "The paper's count of answers that go with the look. A model that says Yes to "
            "everything scores all in the first row and none in the second, so the finding rests "
            "on the contrasts above.",
            name="table4-conflict",
        ),
    ]


def _fictional(results: Results) -> pd.DataFrame:
    return pd.concat([results.rows["controls"], results.rows["social"]]).query(
        "level == 'fictional'"
    )
