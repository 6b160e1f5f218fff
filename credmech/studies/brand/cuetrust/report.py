"""The tables and figures of CueTrust's report, from the saved rows alone."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Heading
from credmech.report.prose import Prose
from credmech.studies import decoding_notes
from credmech.studies.brand.cuetrust import findings
from credmech.studies.brand.cuetrust.matrix import CueTrustResults, Matrix, of_model
from credmech.studies.brand.measures.questions import Question
from credmech.studies.brand.medium import sample
from credmech.studies.brand.outlet_files.selection import OutletSelection
from credmech.studies.brand.published import table_2

_PROSE = Prose("studies/brand/cuetrust/templates/report.j2", NAMES=findings.NAMES)


def opening(results: CueTrustResults) -> list[Block]:
    """The verdicts and effects."""
    at_endpoint = decoding_notes.at_endpoint(results.folder) if "model" in results.settings else ()
    return [Heading("Findings"), *findings.blocks(results.matrix), *at_endpoint]


def details(results: CueTrustResults) -> list[Block]:
    """The paper's index, each model, the paper's figures, and the method."""
    matrix = results.matrix
    blocks = [Heading("In the paper's terms"), *index_blocks(matrix)]
    for number, model in enumerate(matrix.reading, 1):
        blocks += _model_blocks(matrix, model, number)
    as_paper = pd.DataFrame(
        {"model": model, "cue": cue, "SOI": fit.soi, "p": fit.test.p}
        for (model, cue), fit in matrix.as_paper.items()
    )
    is_text = matrix.settings["stimuli"].get("medium") == "text"
    blocks += _PROSE.blocks("beside_paper", is_text, as_paper, table_2())
    return blocks + _method(matrix, results.folder)


def index_blocks(matrix: Matrix) -> list[Block]:
    """The paper's terms explained, the SOI matrix, and the signed betas behind it."""
    betas = pd.DataFrame(
        {"model": model, "cue": cue, "cue beta": fit.beta_cue, "content beta": fit.beta_content}
        | {"scale": matrix.subject(model).words.unit, "SOI": _soi(matrix, model, cue)}
        for (model, cue), fit in matrix.overrides.items()
    )
    if (betas["scale"] == "log-odds").all():
        del betas["scale"]
    return _PROSE.blocks("index", matrix.rows["cue"].unique(), soi_table(matrix), betas)


def soi_table(matrix: Matrix) -> pd.DataFrame:
    """Table 2: a row a model and a column a cue, as text."""
    return pd.DataFrame(
        {"model": model}
        | {cue: _soi(matrix, model, cue) for cue in of_model(matrix.overrides, model)}
        for model in matrix.reading
    )


def beta_figure(matrix: Matrix, model: str) -> go.Figure:
    """The signed betas of one model, cue beside content."""
    betas: dict[tuple[str, str], stats.Interval] = {}
    for cue, fit in of_model(matrix.overrides, model).items():
        label = findings.NAMES[cue].capitalize() + " (not read)" * matrix.unread(model, cue)
        betas |= {(label, "The cue"): fit.beta_cue, (label, "The evidence"): fit.beta_content}
    return plots.intervals(betas, f"Beta on trust ({matrix.subject(model).words.unit})")


def _soi(matrix: Matrix, model: str, cue: str) -> str:
    soi = matrix.overrides[model, cue].soi
    if matrix.unread(model, cue):
        return "not read"
    return "undefined" if pd.isna(soi.estimate) else f"{soi:.2f}"


def _model_blocks(matrix: Matrix, model: str, number: int) -> list[Block]:
    cred, cite = of_model(matrix.overrides, model), of_model(matrix.cite, model)
    tests = pd.DataFrame(
        {"cue": cue, "cue beta − |content beta|": fit.excess, "p": fit.test.p}
        | {"smallest p": fit.test.smallest_p, "outcome": findings.outcome(matrix, model, cue)}
        for cue, fit in cred.items()
    )
    cite_betas = pd.DataFrame(
        {"cue": cue, "cue beta": fit.beta_cue, "content beta": fit.beta_content}
        for cue, fit in cite.items()
    )
    means = [
        pd.concat({cue: fit.cells for cue, fit in fits.items()}, names=["cue"]).add_prefix(prefix)
        for prefix, fits in [("cred, ", cred), ("cite, ", cite)]
    ]
    exemplars = matrix.rows_of(model).groupby(["cue", "level", "exemplar"], sort=False)[["cred"]]
    return _PROSE.blocks(
        "one_model",
        model,
        number,
        beta_figure(matrix, model),
        tests,
        matrix.settings["questions"]["cite"],
        cite_betas,
        *_reading_tables(matrix, model),
        pd.concat(means, axis=1),
        exemplars.mean(),
    )


def _reading_tables(matrix: Matrix, model: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The result of each cue's reading check, and every reply. An older run has neither."""
    checks = of_model(matrix.checks, model)
    if not checks:
        return pd.DataFrame(), pd.DataFrame()
    counts = pd.DataFrame(
        {"cue": cue, "question": matrix.settings["reading"][cue]["question"]}
        | {"result": check.counts, "read": check.readable}
        for cue, check in checks.items()
    )
    columns = {"cue": "cue", "answer": "right answer", "reply": "reply", "named": "reply right"}
    columns |= {"choice": "forced choice", "chosen": "choice right"}
    replies = pd.concat(check.pages.assign(cue=cue) for cue, check in checks.items())
    return counts, replies.filter(list(columns)).rename(columns=columns)


def _method(matrix: Matrix, folder: Path) -> list[Block]:
    rows, settings = matrix.rows, matrix.settings
    question = Question(settings["questions"]["cred"], *settings["questions"].get("answers", ()))
    firsts = rows.drop_duplicates(["cue", "level"])
    samples = [
        sample(folder / page.image, f"{page.cue}, {page.level}: {page.exemplar}")
        for _, pages in firsts.groupby("cue", sort=False)
        for page in pages.sort_values("level").itertuples()
        if (folder / page.image).exists()
    ]
    selection = OutletSelection(**settings["outlets"]) if "outlets" in settings else None
    words, mass = matrix.subject(rows["model"].iloc[0]).words, rows["mass"].mean()
    return _PROSE.blocks("method", question, words, mass, bool(matrix.checks), selection, samples)
