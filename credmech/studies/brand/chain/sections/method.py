"""What was measured, and whether the model can read the masthead."""

import pandas as pd

from credmech.report import Block
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import pictures, prose

_PROSE = prose("method")


def pages(results: Results) -> list[Block]:
    """The section on the pages. It shows the first and last outlet's, and two controls."""
    rows = results.rows["prior"]
    first = pd.concat([rows, results.rows["controls"]]).query("article == article.iloc[0]")
    named = [first[first["outlet"] == name] for name in rows["outlet"].iloc[[0, -1]]]
    samples = pd.concat([*named, first[first["outlet"].isna()].iloc[[0, -1]]])
    none = f"Control: no {results.words.masthead}"
    names = samples["level"].map({"fictional": "Control: a fictional name", "none": none})
    captions = names.fillna(samples["outlet"]) + ", " + samples["skin"]
    return _PROSE.blocks("pages", results, rows, pictures(results, samples, captions))


def legibility(results: Results) -> list[Block]:
    """The section on the reading check."""
    columns = {
        "outlet": results.words.masthead.capitalize(),
        "skin": results.words.skin.capitalize(),
        "reply": "Reply",
        "named": "Reply right",
        "choice": "Forced choice",
        "chosen": "Choice right",
    }
    replies = results.reading.pages.filter(list(columns)).rename(columns=columns)
    n_outlets = results.rows["prior"]["outlet"].nunique() if results.ran("prior") else 0
    return _PROSE.blocks("legibility", results, replies, n_outlets)
