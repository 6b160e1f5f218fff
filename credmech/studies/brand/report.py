"""The report and CSVs of a run, derived from its rows alone."""

import pandas as pd

from credmech.report import (
    Block,
    Bullets,
    Figure,
    Gallery,
    Heading,
    NotRun,
    Paragraph,
    Picture,
    Table,
    Verdict,
    write_report,
)
from credmech.store.files import PathLike
from credmech.store.outputs import writing_outputs
from credmech.store.tables import write_csv
from credmech.studies.brand import figures, published, tables
from credmech.studies.brand.chain import overview
from credmech.studies.brand.prior import held_out_range, skin_effect
from credmech.studies.brand.probing import chosen_r2
from credmech.studies.brand.questions import LOW_MASS
from credmech.studies.brand.results import Results, read_results


def rebuild_report(folder: PathLike) -> Results:
    """Write `report.html` and the CSVs of a finished run from its saved rows, with no model."""
    results = read_results(folder)
    # The CSV of an analysis that was not run may be left from a run at another layer.
    obsolete = [f"{name}.csv" for name in results.outcome.get("not_run", ())]
    with writing_outputs(results.folder, obsolete) as drafts:
        for name, rows in results.rows.items():
            write_csv(rows, drafts / f"{name}.csv")
        write_report(
            drafts / "report.html",
            "Does the masthead decide what the model trusts?",
            report_blocks(results),
            subtitle=results.settings["model"]["name"],
            settings=results.settings,
        )
    return results


def report_blocks(results: Results) -> list[Block]:
    """The whole report, section by section."""
    behaviour, mechanism = ((), ()) if results.quick else (overview.BEHAVIOUR, overview.MECHANISM)
    sections = (findings, _method, _reading, _prior, *behaviour, _probes, _patching, *mechanism)
    return [block for section in sections for block in section(results)]


def prior_verdict(results: Results) -> Verdict:
    """The main finding in words, with the figures behind it."""
    reading, gap = results.reading, results.prior.gap
    read = (
        f"The model names {reading.named} of {reading.n_outlets} outlets in both page styles when "
        f"asked, and picks {reading.chosen} in a forced choice; {reading.needed} are needed."
    )
    if reading.readable and reading.named < reading.needed:
        read += " Only the forced choice passes: the names get through, but the reading is weak."
    measured = f"High-rated minus low-rated outlets: {gap:+.2f} log-odds."
    if results.finding == "unreadable":
        return Verdict(
            "Unreadable: the model does not read the mastheads reliably, so this run cannot say "
            "whether it has a prior.",
            f"{read} Try a higher image resolution or a larger model. {measured} That cannot be "
            "put down to the outlets' identity, whatever its size.",
            "warning",
        )
    if results.finding == "prior":
        trusted = "more" if gap.above(0) else "less"
        against = "" if gap.above(0) else ", against the ratings"
        return Verdict(
            f"Prior: the model trusts the same page {trusted} under a high-rated outlet's "
            f"name{against}.",
            f"{measured} {read}",
            "found",
        )
    return Verdict(
        "Readable, no prior detected: the model reads the mastheads, but the gap between "
        "high-rated and low-rated outlets may be 0.",
        f"{measured} A gap inside the interval is not ruled out, nor is a liking for single "
        f"outlets. {read}",
    )


def locus_verdict(results: Results) -> Verdict:
    """Where the masthead's effect reaches the last token, or why no layer is named."""
    curves = results.curves
    layers = sorted(curve.crossing for curve in curves if curve.crossing is not None)
    if not layers:
        return Verdict(
            "No layer is named: no pair of outlets has a transfer that crosses one half.",
            "Transfer is undefined for a pair whose gap may be 0. Raw log-odds are shown instead.",
        )
    where = f"layer {layers[0]}" if len(set(layers)) == 1 else f"layers {layers[0]} to {layers[-1]}"
    bounds = [bound for curve in curves for bound in curve.crossing_bounds if bound is not None]
    bands = f", whose intervals allow layers {min(bounds)} to {max(bounds)}" if bounds else ""
    is_prior = results.finding == "prior"
    return Verdict(
        f"Half of the masthead's effect has reached the last token at {where}, of layers 0 to "
        f"{len(curves[0].shift) - 1}.",
        f"This rests on {len(layers)} of {len(curves)} pairs of outlets{bands}."
        + " No prior was established, so it locates what these mastheads do, not a credibility "
        "prior." * (not is_prior),
        "found" if is_prior else "unclear",
    )


def findings(results: Results) -> list[Block]:
    """The report's opening: the verdicts, and any warning that the rows call for."""
    blocks: list[Block] = [Heading("Findings"), prior_verdict(results), locus_verdict(results)]
    confounded = results.prior_as_paper.gap
    if results.prior.gap.holds(0) and not confounded.holds(0):
        blocks.append(
            Verdict(
                "The paper's design would find a gap here that ours does not.",
                f"It gives {confounded:+.2f} log-odds, but shows each tier in a page style of its "
                "own and counts pages as independent. The style alone moves this model by "
                f"{skin_effect(results.rows['prior']):+.2f}.",
                "warning",
            )
        )
    if (mass := results.rows["prior"]["mass"].mean()) < LOW_MASS:
        blocks.append(
            Verdict(
                "The model seldom answers Yes or No.",
                f"It puts {mass:.1%} of its probability on the two words, so the scores compare "
                "answers that it is unlikely to give.",
                "warning",
            )
        )
    return blocks if results.quick else [*blocks, *overview.findings(results)]


def _method(results: Results) -> list[Block]:
    rows, controls = results.rows["prior"], results.rows["controls"]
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
        Heading("What was measured"),
        Paragraph(
            f"The main measurement takes {len(rows) + len(controls)} pictures of news pages: "
            f"{rows['article'].nunique()} articles, each in two page styles "
            f"(skins), under the names of {rows['outlet'].nunique()} outlets, a fictional "
            f"name and no name. It was asked: “{results.settings['questions']['cred']}” A page's "
            "credibility is the log-odds of Yes against No: 0 is undecided, and +1 makes Yes 2.7 "
            f"times as likely as No. The two words held {rows['mass'].mean():.0%} of the "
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


def _reading(results: Results) -> list[Block]:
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
        Heading("Can the model read the masthead?"),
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


def _prior(results: Results) -> list[Block]:
    rows, prior = results.rows["prior"], results.prior
    tiers = "The outlets' tiers and ratings were given with them."
    if figures.rating_scale(prior) == "mbfc":
        tiers = (
            "Outlets fall into a high and a low tier by their Media Bias/Fact Check (MBFC) "
            "factual-reporting score, one third party's rating."
        )
    against_ratings: Block = NotRun("Credibility against the rating", "No outlet has a rating.")
    if prior.outlets["rating"].notna().any():
        caption = "Credibility against the rating, in our design."
        against_ratings = Figure(figures.rating_figure(prior), caption)
    return [
        Heading("The prior"),
        Paragraph(
            f"{tiers} The tier gap is the high tier's "
            "mean credibility minus the low tier's; the range is the top outlet's minus the "
            "bottom one's. A positive correlation means agreement with the ratings."
        ),
        Table(
            tables.summary_table(results),
            "The prior in sum. Each p for this model is two-sided, and exact up to 8 outlets; "
            "the paper's p for Spearman matches the one-sided exact value.",
        ),
        Paragraph(
            "A range is positive even for noise. Choosing the top and bottom outlets on some "
            f"articles and measuring them on another gives {held_out_range(rows):+.2f}. The skin "
            f"alone, broadsheet minus tabloid, moves credibility by {skin_effect(rows):+.2f}."
        ),
        Figure(
            figures.name_effect_figure(results),
            "What each name adds to the very same page. Intervals are over articles.",
        ),
        Table(
            tables.outlet_table(results),
            "Credibility by outlet. These intervals also hold the differences between articles.",
            {tables.RATINGS[figures.rating_scale(prior)]: "g"}
            | dict.fromkeys([*figures.DESIGNS.values(), figures.PAPER], "+.2f"),
        ),
        against_ratings,
        Table(
            tables.control_table(results),
            "Mean credibility by masthead and skin.",
            {"Broadsheet": "+.2f", "Tabloid": "+.2f"},
        ),
    ]


def _probes(results: Results) -> list[Block]:
    probes, choices = results.rows["probes"], results.rows["probe_choice"]
    blocks: list[Block] = [
        Heading("Probes: where can credibility be read?"),
        Paragraph(
            "A probe is a linear model fitted to one layer's state at the prompt's last token. It "
            "shows what is present there, not what the model uses. The regression probe predicts "
            "credibility for an outlet that it was not fitted on: R² is 1 if it is perfect, and 0 "
            "or less if it does no better than the mean. In our design it must predict what the "
            "masthead adds, so that recognising the article or the skin earns nothing. The last "
            "layers score well by construction, since the answer is read from them."
        ),
    ]
    if choices.empty:
        blocks.append(NotRun("The regression probe", "the masthead does not move the score."))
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
            Figure(figures.regression_figure(probes), "The regression probe by layer."),
        ]
    return [
        *blocks,
        Paragraph(
            "A second probe tells the high tier from the low. It can do so by recognising names, "
            "so a control task gives the outlets arbitrary tiers; selectivity is the true task's "
            "accuracy minus the control's. Only accuracy on new outlets, one of each tier held "
            "out at a time, shows that the tier itself is there. Guessing scores 0.5. The paper's "
            "values are an accuracy of 1.0 at every "
            f"layer and {published.CONTROL_ACCURACY} on the control task."
        ),
        Figure(figures.classifier_figure(probes, "ours"), "The tier probe in our design."),
        Figure(
            figures.classifier_figure(probes, "paper"),
            "The tier probe in the paper's design, where the skin alone gives the tier away. One "
            "curve hides the other where both are perfect.",
        ),
    ]


def _patching(results: Results) -> list[Block]:
    defined = [curve for curve in results.curves if curve.defined]
    undefined = [curve for curve in results.curves if not curve.defined]
    paper = published.transfer().query("transfer >= 0.5").iloc[0]
    blocks: list[Block] = [
        Heading("Patching: where does the effect arrive?"),
        Paragraph(
            "Two pages differ only in the masthead. After one layer, the last token's state is "
            "copied from the donor page into the recipient, and the model runs on. Transfer is "
            "the share of the gap between their credibilities that moves with it. It ends at 1 by "
            "construction, and shows where the effect arrives at the last token, no more. Where "
            "the gap's interval holds 0 there is nothing to take a share of, and no layer is "
            "named. The pairs were fixed beforehand; intervals are over articles, pair by pair."
        ),
        Table(
            tables.crossing_table(results),
            "Layers count from 0; brackets give where the band crosses. The paper's value is "
            f"layer {paper['layer']} (its {paper['paper_layer']}), depth {paper['depth']:.2f}.",
            {"Gap (log-odds)": "+.3f"},
        ),
    ]
    if defined:
        caption = "Transfer by layer. Where a gap is barely clear of 0, its band runs off the axis."
        blocks.append(Figure(figures.transfer_figure(defined), caption))
    if undefined:
        caption = "Raw log-odds for the pairs whose transfer is undefined."
        blocks.append(Figure(figures.shift_figure(undefined), caption))
    if results.curve_as_paper is None:
        return blocks
    missing = " This model's transfer is undefined there." * (not results.curve_as_paper.defined)
    return [
        *blocks,
        Figure(
            figures.depth_figure(results.curve_as_paper),
            f"{results.curve_as_paper.name} as tabloids: the paper's Table 6, whose earlier layers "
            f"are all at 0.01 or less.{missing}",
        ),
    ]
