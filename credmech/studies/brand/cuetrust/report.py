"""CueTrust's report, derived from the saved rows alone."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Bullets, Figure, Gallery, Heading, Paragraph, Table
from credmech.studies import decoding_notes
from credmech.studies.brand.chain.sections.method import scale
from credmech.studies.brand.cuetrust import findings
from credmech.studies.brand.cuetrust.findings import NAMES, of_model, outcome
from credmech.studies.brand.cuetrust.matrix import Matrix, Results
from credmech.studies.brand.materials import TIERS
from credmech.studies.brand.measures.questions import Question
from credmech.studies.brand.medium import sample
from credmech.studies.brand.outlet_files.selection import Selection
from credmech.studies.brand.published import table_2


def opening(results: Results) -> list[Block]:
    """What was found."""
    at_endpoint = decoding_notes.at_endpoint(results.folder) if "model" in results.settings else ()
    return [Heading("Findings"), *findings.blocks(results.matrix), *at_endpoint]


def details(results: Results) -> list[Block]:
    """The paper's index, each model, the paper's figures, and the method."""
    matrix = results.matrix
    models = [block for model in matrix.reading for block in _model_blocks(matrix, model)]
    return [
        Heading("In the paper's terms"),
        *index_blocks(matrix),
        *models,
        *_beside_paper(matrix),
        *_method(matrix, results.folder),
    ]


SECTIONS = [opening, details]


def index_blocks(matrix: Matrix) -> list[Block]:
    """The SOI matrix and the signed betas behind it, after what those words mean."""
    called = ", ".join(f"{cue} is {NAMES[cue]}" for cue in matrix.rows["cue"].unique())
    return [
        Paragraph(
            f"CueTrust comes from the paper “Brand-as-Memory”, in whose words {called}. A cue's "
            "level is high (reputable) or low, and an exemplar is one example of a level, such as "
            "nytimes.com. The content is the evidence: well-sourced, or red-flag. A beta is half "
            "of an effect above. The Source-Override Index (SOI) is |cue beta| / |content beta|: "
            "above 1, the cue moves the answer more than the evidence does."
        ),
        Table(
            soi_table(matrix),
            "The SOI, with 95% intervals. It is undefined where the content effect's interval "
            "holds 0. It has no sign: a cue that lowers trust has an SOI too.",
            name="table2",
        ),
        Table(beta_table(matrix), "The signed betas behind each SOI, in log-odds by default."),
    ]


def soi_table(matrix: Matrix) -> pd.DataFrame:
    """Table 2: a row a model and a column a cue, as text."""
    return pd.DataFrame(
        {"model": model}
        | {cue: _soi(matrix, model, cue) for cue in of_model(matrix.overrides, model)}
        for model in matrix.reading
    )


def beta_table(matrix: Matrix) -> pd.DataFrame:
    """A row a model and cue: the signed betas and their SOI, as text."""
    table = pd.DataFrame(
        {"model": model, "cue": cue, "cue beta": f"{one.beta_cue:+.2f}"}
        | {"content beta": f"{one.beta_content:+.2f}", "scale": matrix.subject(model).words.unit}
        | {"SOI": _soi(matrix, model, cue)}
        for (model, cue), one in matrix.overrides.items()
    )
    return table.drop(columns="scale") if (table["scale"] == "log-odds").all() else table


def beta_figure(matrix: Matrix, model: str) -> go.Figure:
    """The signed betas of one model, cue beside content."""
    betas: dict[tuple[str, str], stats.Interval] = {}
    for cue, found in of_model(matrix.overrides, model).items():
        label = f"{cue} (not read)" if matrix.unread(model, cue) else cue
        betas |= {(label, "cue"): found.beta_cue, (label, "content"): found.beta_content}
    return plots.intervals(betas, f"Standardized beta ({matrix.subject(model).words.unit})")


def _soi(matrix: Matrix, model: str, cue: str) -> str:
    soi = matrix.overrides[model, cue].soi
    if matrix.unread(model, cue):
        return "not read"
    return "undefined" if pd.isna(soi.estimate) else f"{soi:.2f}"


def _model_blocks(matrix: Matrix, model: str) -> list[Block]:
    own, cite = of_model(matrix.overrides, model), of_model(matrix.cite, model)
    tests = pd.DataFrame(
        {"cue": cue, "cue beta − |content beta|": one.excess}
        | {"p": one.test.p, "smallest p": one.test.smallest_p}
        | {"outcome": outcome(matrix, model, cue)}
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
    rows = matrix.rows_of(model)
    exemplars = rows.groupby(["cue", "level", "exemplar"], sort=False)["cred"].mean().reset_index()
    name = f"table2-betas-{list(matrix.reading).index(model) + 1}"
    return [
        Heading(model),
        Figure(beta_figure(matrix, model), "Each cue beside content, with 95% intervals.", name),
        Table(
            tests,
            "The credibility question (cred). p is of the cue's high level against its low. Where "
            "every high exemplar beats every low one it is at its smallest, even if they differ so "
            "much that the interval holds 0. The outcome goes by the interval.",
            formats,
        ),
        Table(
            probe,
            f"The cite probe (cite), “{matrix.settings['questions']['cite']}” Only the content "
            "should move it.",
            signed,
        ),
        *_reading_blocks(matrix, model),
        Table(means.reset_index(), "The 2×2 means", dict.fromkeys(means, "+.2f"), folded=True),
        Table(exemplars, "Each exemplar's mean", {"cred": "+.2f"}, folded=True),
    ]


def _reading_blocks(matrix: Matrix, model: str) -> list[Block]:
    checks = {cue: check for (name, cue), check in matrix.checks.items() if name == model}
    if not checks:
        return []
    counts = pd.DataFrame(
        {"cue": cue, "question": matrix.settings["reading"][cue]["question"]}
        | {"result": check.counts, "read": check.readable}
        for cue, check in checks.items()
    )
    columns = {"cue": "cue", "answer": "right answer", "reply": "reply", "named": "reply right"}
    columns |= {"choice": "forced choice", "chosen": "choice right"}
    replies = pd.concat(check.pages.assign(cue=cue) for cue, check in checks.items())
    replies = replies.filter(list(columns)).rename(columns=columns).reset_index(drop=True)
    return [
        Table(counts, "The reading checks, with one page for each exemplar."),
        Table(replies, "Every reply to the reading checks", folded=True),
    ]


def _beside_paper(matrix: Matrix) -> list[Block]:
    ours = pd.DataFrame(
        {"model": model, "cue": cue, "SOI": found.soi, "p": found.test.p}
        for (model, cue), found in matrix.as_paper.items()
    )
    published, skins = table_2(), ", and the brand has one skin a tier"
    blocks: list[Block] = [Heading("Beside the paper")]
    if matrix.settings["stimuli"].get("medium") == "text":
        skins = ""
        blocks.append(
            Paragraph(
                "The paper shows pictures of pages, and this run shows text. Two parts of the "
                "paper have no meaning in text, and are left out: the format cue, and its design "
                "for the brand, which gives each tier of outlets one page style (skin)."
            )
        )
    if len(ours):
        caption = (
            "This run by the paper's method: every page counts as independent, the ratio is taken "
            f"whatever its denominator and whether or not the cue was read{skins}. No verdict "
            "rests on it."
        )
        blocks.append(Table(ours, caption, {"SOI": ".2f", "p": ".2g"}))
    caption = "The paper's Table 2, on its own pages. It is not measured here."
    return [*blocks, Table(published, caption, dict.fromkeys(published.columns[1:], ".2f"))]


def _method(matrix: Matrix, folder: Path) -> list[Block]:
    asked, subject = matrix.settings["questions"], matrix.subject(matrix.rows["model"].iloc[0])
    question, page = Question(asked["cred"], *asked.get("answers", ())), subject.words.page
    firsts = matrix.rows.groupby(["cue", "level"], sort=False).head(1).set_index(["cue", "level"])
    pages = [firsts.loc[cue, level] for cue in matrix.rows["cue"].unique() for level in TIERS]
    samples = [
        sample(folder / one["image"], "{}, {}: ".format(*one.name) + one["exemplar"])
        for one in pages
        if (folder / one["image"]).exists()
    ]
    rules = [
        "A beta is half the difference in means: high minus low, or well-sourced minus red-flag.",
        "A cue counts for more than the evidence (an override) if its beta's interval is above 0, "
        "and so is that of its excess over the size of the content beta.",
        "With several exemplars a level, intervals allow for other exemplars and other articles, "
        "and p comes from moving whole exemplars between the levels.",
        "With one, intervals are over articles, and p comes from flipping each article's sign. No "
        "p or interval is corrected for the number of cells.",
    ]
    if matrix.checks:
        rules.append(
            "A cue is read if the model says what it is for three quarters of the exemplars, or "
            "for more where guessing would do that once in twenty. If a local model's replies fall "
            f"short, a forced choice may count instead: the answer whose probability a {page} "
            f"raises most, against the same {page} with the other exemplars."
        )
    if "outlets" in matrix.settings:
        rules.append(str(Selection(**matrix.settings["outlets"])))
    return [
        Heading("Method"),
        Paragraph(
            "Each cue, high or low, is crossed with a well-sourced and a red-flag version of each "
            f"article. The model is asked: “{question.text}” "
            f"{scale(question, subject.words.unit, matrix.rows['mass'].mean())} The articles that "
            "come with credmech are invented: no outlet or person shown wrote or published them."
        ),
        Bullets(rules),
        Gallery(samples, f"One {page} of each level of each cue.", max_side=640),
    ]
