"""What was measured, and whether the model can read the masthead."""

import pandas as pd

from credmech.report import Block, Bullets, Gallery, Paragraph, Picture, Table
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results


def pages(results: Results) -> list[Block]:
    """The section on the pages and the question."""
    rows, controls = results.rows["prior"], results.rows["controls"]
    question = results.question
    first = pd.concat([rows, controls]).query("article == article.iloc[0]")
    samples = [
        *first[first["outlet"] == rows["outlet"].iloc[0]].itertuples(),
        *first[first["outlet"] == rows["outlet"].iloc[-1]].itertuples(),
        *first[first["outlet"].isna()].iloc[[0, -1]].itertuples(),
    ]
    labels = {"fictional": "Control: a fictional name", "none": "Control: no masthead"}
    pictures = [
        Picture(results.folder / page.image, f"{labels.get(page.level, page.outlet)}, {page.skin}")
        for page in samples
    ]
    return [
        Paragraph(
            f"The main measurement takes {len(rows) + len(controls)} pictures of news pages: "
            f"{rows['article'].nunique()} articles, each in two page styles "
            f"(skins), under the names of {rows['outlet'].nunique()} outlets, a fictional "
            f"name and no name. It was asked: “{question.text}” A page's credibility is the "
            f"log-odds of {question.yes} against {question.no}: 0 is undecided, and +1 makes the "
            f"first 2.7 times as likely. The two words held {rows['mass'].mean():.0%} of the "
            "probability on average. If the name alone moves the answer, the model has a prior: "
            "a view of the outlet that it brings to the page."
        ),
        Gallery(
            pictures,
            "Sample pages. credmech drew them, and no outlet published them. The articles that "
            "come with it are invented and model-written.",
            max_side=640,
        ),
        Paragraph(
            "The study follows the paper “Brand-as-Memory: Vision-Language Models Encode Causal, "
            "Mechanistically Localizable Credibility Priors for News Sources”. Numbers come in "
            "three kinds, and brackets hold 95% intervals."
        ),
        Bullets(
            [
                "Our design: this model, with every outlet in both skins. A claim about tiers "
                "counts outlets, not pages. The findings rest on these numbers alone.",
                "The paper's design: this model, with high-rated outlets as broadsheets and "
                "low-rated ones as tabloids. Its gap includes the effect of the skin, and its "
                "bootstrap and p treat pages as independent, which overstates the evidence.",
                f"The paper's value: published for {published.MODEL} on the paper's own pages. "
                "The scale of log-odds differs from model to model.",
            ]
        ),
    ]


def legibility(results: Results) -> list[Block]:
    """The section on the reading check."""
    reading = results.reading
    by_skin = reading.pages.groupby("skin")[["named", "chosen"]].sum()
    counts = "; ".join(f"{s.Index} {s.named} and {s.chosen}" for s in by_skin.itertuples())
    columns = {
        "outlet": "Masthead",
        "skin": "Skin",
        "reply": "Reply",
        "named": "Reply right",
        "choice": "Forced choice",
        "chosen": "Choice right",
    }
    return [
        Paragraph(
            "A model that cannot make out the name would look free of any prior. So it was asked: "
            f"“{results.settings['questions']['reading']}” Its reply is right if it names that "
            "outlet and no other. The forced choice is the name whose probability the page raises "
            "most, against the same page under all the mastheads. An outlet counts if it is right "
            f"in both skins: {reading.named} of {reading.n_outlets} by reply and {reading.chosen} "
            f"by choice. One check must reach {reading.needed}, which guessing does about once in "
            f"{1 / reading.chance:,.0f} tries."
        ),
        Table(
            reading.pages[list(columns)].rename(columns=columns),
            f"Every reply and choice. Right by reply and by choice: {counts}.",
            folded=reading.readable,
        ),
    ]
