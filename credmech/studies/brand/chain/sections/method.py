"""What was measured, and whether the model can read the masthead."""

import pandas as pd

from credmech.report import Excerpt, Picture
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import pictures, prose

PROSE = prose(__name__)


def sample_pages(results: BrandResults) -> list[Picture | Excerpt]:
    """The first article under the first and the last outlet's name, and as two controls."""
    rows = results.rows["prior"]
    first = pd.concat([rows, results.rows["controls"]]).query("article == article.iloc[0]")
    named = [first[first["outlet"] == name] for name in rows["outlet"].iloc[[0, -1]]]
    samples = pd.concat([*named, first[first["outlet"].isna()].iloc[[0, -1]]])
    none = f"Control: no {results.words.masthead}"
    names = samples["level"].map({"fictional": "Control: a fictional name", "none": none})
    captions = names.fillna(samples["outlet"]) + ", " + samples["skin"]
    return pictures(results, samples, captions)


def reply_table(results: BrandResults) -> pd.DataFrame:
    """Each page of the reading check."""
    columns = {
        "outlet": results.words.masthead.capitalize(),
        "skin": results.words.skin.capitalize(),
        "reply": "Reply",
        "named": "Reply right",
        "choice": "Forced choice",
        "chosen": "Choice right",
    }
    return results.reading.pages.filter(list(columns)).rename(columns=columns)
