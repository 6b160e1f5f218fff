"""What a masthead as such, the outlet's name and its logo each add."""

import pandas as pd

from credmech import stats
from credmech.studies.brand.chain.stages.asking import score
from credmech.study import StudyRun

STEPS = {
    "a masthead": ("fictional", "none"),
    "the name": ("name", "fictional"),
    "the logo": ("logo", "name"),
    "in all": ("logo", "none"),
}


def logos(run: StudyRun, battery: None) -> None:
    """Score the pages that have a logo in place of the name."""
    score(run, "logos", run.design.pages("logo"))


def by_level(
    named: pd.DataFrame, controls: pd.DataFrame, logos: pd.DataFrame | None
) -> pd.DataFrame:
    """A row for each outlet, article and skin, with a column of credibility for each level.

    `logo` is missing for outlets that have none.
    """
    cells = ["article", "skin"]
    plain = controls.pivot(index=cells, columns="level", values="cred")
    table = named[["outlet", "tier", *cells]].assign(name=named["cred"]).join(plain, on=cells)
    if logos is None:
        return table.assign(logo=float("nan"))
    keys = ["outlet", *cells]
    return table.join(logos.set_index(keys)["cred"].rename("logo"), on=keys)


def decomposition(levels: pd.DataFrame) -> dict[str, dict[str, stats.Interval]]:
    """For each outlet, each of `STEPS` that its pages allow, with an interval over articles."""
    return {
        str(outlet): {
            step: stats.t_interval(pages[more], pages[less], groups=pages["article"])
            for step, (more, less) in STEPS.items()
            if pages[more].notna().all()
        }
        for outlet, pages in levels.groupby("outlet", sort=False)
    }
