"""CueTrust's report and CSVs, derived from the saved rows alone."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import (
    Block,
    Bullets,
    Figure,
    Gallery,
    Heading,
    Paragraph,
    Picture,
    Table,
    Verdict,
)
from credmech.studies.brand.cuetrust.matrix import Matrix, Results
from credmech.studies.brand.materials import TIERS
from credmech.studies.brand.override import Override, content_effect
from credmech.studies.brand.published import table_2
from credmech.studies.brand.questions import LOW_MASS


def findings(results: Results) -> list[Block]:
    """The report's opening."""
    return [Heading("Findings"), *matrix_blocks(results.matrix)]


def details(results: Results) -> list[Block]:
    """Each model, the paper's figures, and the method."""
    matrix = results.matrix
    models = [block for model in matrix.reading for block in _model_blocks(matrix, model)]
    return [*models, *_beside_paper(matrix), *_method(matrix, results.folder)]


SECTIONS = [findings, details]


def matrix_blocks(matrix: Matrix) -> list[Block]:
    """The verdicts on every model, the SOI matrix, and the signed betas behind it."""
    caption = (
        "SOI = |cue beta| / |content beta|, with 95% intervals. It is undefined where the content "
        "effect's interval holds 0. It has no sign: a cue that lowers trust has an SOI too."
    )
    found = [verdict for model in matrix.reading for verdict in verdicts(matrix, model)]
    betas = Table(beta_table(matrix), "The signed betas behind each SOI, in log-odds.")
    return [*found, Table(soi_table(matrix), caption, name="table2"), betas]


def verdicts(matrix: Matrix, model: str) -> list[Verdict]:
    """Which cues override content for this model, and whether it reads the body at all."""
    own = _of(matrix.overrides, model)
    reading = matrix.reading[model]
    detail = " ".join(f"{cue.capitalize()}: {outcome(found)}." for cue, found in own.items())
    if single := [cue for cue, found in own.items() if found.n_exemplars == 1]:
        detail += (
            f" With one exemplar a level, the results for {', '.join(single)} are about those "
            "exemplars, not about the cue in general."
        )
    cues = ", ".join(cue for cue, found in own.items() if found.overrides)
    if not cues:
        result = [Verdict(f"{model}: no cue is shown to override content.", detail)]
    elif reading.above(0):
        result = [Verdict(f"{model}: content is overridden by {cues}.", detail, "found")]
    else:
        text = f"{model}: content is outweighed by {cues}, but the model may not read that content."
        result = [Verdict(text, detail)]

    rows = matrix.rows[matrix.rows["model"] == model]
    result.append(_reading_verdict(model, reading, content_effect(rows, "cred")))
    mass = rows[["mass", "cite_mass"]].mean()
    if mass.min() < LOW_MASS:
        shares = "{:.0%} on the credibility question and {:.0%} on the cite probe.".format(*mass)
        text = f"{model} would often give neither answer."
        result.append(Verdict(text, f"Their mean probability is {shares}", "warning"))
    return result


def outcome(found: Override) -> str:
    """One cell in a few words."""
    if found.overrides:
        return "exceeds content"
    if found.beta_cue.below(0):
        return "reversed, with the low level trusted more"
    if found.beta_cue.above(0):
        return "raises trust, " + (
            "less than content moves it" if found.excess.below(0) else "not shown to exceed content"
        )
    return "no effect detected"


def soi_table(matrix: Matrix) -> pd.DataFrame:
    """Table 2: a row a model and a column a cue, as text."""
    return pd.DataFrame(
        {"model": model} | {cue: _soi(one) for cue, one in _of(matrix.overrides, model).items()}
        for model in matrix.reading
    )


def beta_table(matrix: Matrix) -> pd.DataFrame:
    """A row a model and cue: the signed betas and their SOI, as text."""
    return pd.DataFrame(
        {"model": model, "cue": cue, "cue beta": f"{one.beta_cue:+.2f}"}
        | {"content beta": f"{one.beta_content:+.2f}", "SOI": _soi(one)}
        for (model, cue), one in matrix.overrides.items()
    )


def beta_figure(matrix: Matrix, model: str) -> go.Figure:
    """The signed betas of one model, cue beside content."""
    betas: dict[tuple[str, str], stats.Interval] = {}
    for cue, found in _of(matrix.overrides, model).items():
        betas |= {(cue, "cue"): found.beta_cue, (cue, "content"): found.beta_content}
    return plots.intervals(betas, "Standardized beta (log-odds)")


def _reading_verdict(model: str, cite: stats.Interval, cred: stats.Interval) -> Verdict:
    """From well-sourced minus red-flag on both questions: either shows that the body is seen."""
    probe = f"Cite probe, well-sourced minus red-flag: {cite:+.2f} log-odds."
    if cite.above(0):
        return Verdict(f"{model} reads the body at this resolution.", probe, "found")
    text = "shows no sign that it can read the body at this resolution."
    if cite.below(0):
        text = "gets the cite probe backwards: the body moves it, but not by its evidence."
    elif not cred.holds(0):
        text = "reacts to the sourcing, but the cite probe does not show that it can read the body."
    detail = (
        f"{probe} On the credibility question: {cred:+.2f}. A weak content effect is then not "
        "deference. Try a higher resolution or a larger model."
    )
    return Verdict(f"{model} {text}", detail, "warning")


def _of(cells: dict[tuple[str, str], Override], model: str) -> dict[str, Override]:
    return {cue: found for (name, cue), found in cells.items() if name == model}


def _soi(found: Override) -> str:
    return "undefined" if pd.isna(found.soi.estimate) else f"{found.soi:.2f}"


def _model_blocks(matrix: Matrix, model: str) -> list[Block]:
    own, cite = _of(matrix.overrides, model), _of(matrix.cite, model)
    tests = pd.DataFrame(
        {"cue": cue, "cue beta − |content beta|": one.excess}
        | {"p": one.test.p, "smallest p": one.test.smallest_p, "outcome": outcome(one)}
        for cue, one in own.items()
    )
    probe = pd.DataFrame(
        {"cue": cue, "cue beta": one.beta_cue, "content beta": one.beta_content}
        for cue, one in cite.items()
    )
    formats = {"cue beta − |content beta|": "+.3f", "p": ".2g", "smallest p": ".2g"}
    signed = {"cue beta": "+.3f", "content beta": "+.3f"}
    means = pd.concat(
        {
            question: pd.concat({cue: one.cells for cue, one in fits.items()}, names=["cue"])
            for question, fits in [("cred", own), ("cite", cite)]
        },
        axis=1,
    )
    means.columns = [", ".join(column) for column in means.columns]
    rows = matrix.rows[matrix.rows["model"] == model]
    exemplars = rows.groupby(["cue", "level", "exemplar"], sort=False)["cred"].mean().reset_index()
    name = f"table2-betas-{list(matrix.reading).index(model) + 1}"
    return [
        Heading(model),
        Figure(beta_figure(matrix, model), "Each cue beside content, with 95% intervals.", name),
        Table(
            tests,
            "The credibility question. p is of the cue's high level against its low.",
            formats,
        ),
        Table(probe, "The cite probe, which only the content should move.", signed),
        Table(means.reset_index(), "The 2×2 means", dict.fromkeys(means, "+.2f"), folded=True),
        Table(exemplars, "Each exemplar's mean", {"cred": "+.2f"}, folded=True),
    ]


def _beside_paper(matrix: Matrix) -> list[Block]:
    ours = pd.DataFrame(
        {"model": model, "cue": cue, "SOI": found.soi, "p": found.test.p}
        for (model, cue), found in matrix.as_paper.items()
    )
    published = table_2()
    return [
        Heading("Beside the paper"),
        Table(
            ours,
            "This run by the paper's method: every page counts as independent, the ratio is taken "
            "whatever its denominator, and the brand has one skin a tier. No verdict rests on it.",
            {"SOI": ".2f", "p": ".2g"},
        ),
        Table(
            published,
            "The paper's Table 2, on its own pages. It is not measured here.",
            dict.fromkeys(published.columns[1:], ".2f"),
        ),
    ]


def _method(matrix: Matrix, folder: Path) -> list[Block]:
    asked = matrix.settings["questions"]
    yes, no = asked.get("answers", ("Yes", "No"))
    firsts = matrix.rows.groupby(["cue", "level"], sort=False).head(1).set_index(["cue", "level"])
    pages = [firsts.loc[cue, level] for cue in matrix.rows["cue"].unique() for level in TIERS]
    pictures = [
        Picture(folder / page["image"], "{}, {}: ".format(*page.name) + page["exemplar"])
        for page in pages
        if (folder / page["image"]).exists()
    ]
    return [
        Heading("Method"),
        Paragraph(
            "Each cue, high or low, is crossed with a well-sourced and a red-flag version of each "
            f"article. The score is the log-odds of {yes} against {no} after: “{asked['cred']}” "
            "The articles that come with credmech are invented: no outlet or person shown wrote or "
            "published them."
        ),
        Bullets(
            [
                "A beta is half the difference in means: high minus low, or well-sourced minus "
                "red-flag.",
                "An override takes a cue beta whose interval is above 0, and an interval above 0 "
                "for its excess over the size of the content beta.",
                "With several exemplars a level, intervals allow for other exemplars and other "
                "articles, and p comes from moving whole exemplars between the levels.",
                "With one, intervals are over articles, and p comes from flipping each article's "
                "sign. No p or interval is corrected for the number of cells.",
            ]
        ),
        Gallery(pictures, "One page of each level of each cue.", max_side=640),
    ]
