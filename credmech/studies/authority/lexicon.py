"""Read words with their valence and arousal."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from credmech import CredmechError
from credmech.store import tables
from credmech.store.files import PathLike

BUILT_IN = Path(__file__).parent / "data" / "lexicon.csv"
RATINGS = ("valence", "arousal")
FEWEST_WORDS = 40


@dataclass(frozen=True, eq=False)
class Lexicon:
    """A table of `word`, `valence` and `arousal` on any scale, and where it came from."""

    table: pd.DataFrame
    provenance: str


def read_lexicon(path: PathLike | None = None) -> Lexicon:
    """Read NRC-VAD, the Warriner norms, a table like them, or the built-in list.

    A word that recurs gets the mean of its ratings, so that it cannot be both fitted and held out.
    """
    table = tables.read_table(
        BUILT_IN if path is None else path,
        {"word": ["term"], "valence": ["V.Mean.Sum"], "arousal": ["A.Mean.Sum"]},
        headerless={"word": ".*"} | dict.fromkeys([*RATINGS, "dominance"], r"\W*\d.*"),
        totals="keep",
    )
    if len(blank := table.index[table["word"] == ""]):
        raise CredmechError(f"{tables.where(table, blank[0])}: it has no word.")
    rated = tables.as_shown(table).assign(**{name: tables.numbers(table, name) for name in RATINGS})
    # "Mean" and "sum" are words too, so only ratings far beyond the others mark a row of totals.
    totals, others = rated.loc[table.attrs["totals"]], rated.drop(table.attrs["totals"])
    outsize = totals[list(RATINGS)].abs() > 2 * others[list(RATINGS)].abs().max()
    tables.refuse_totals(table, totals.index[outsize.any(axis=1)])
    rated = rated.groupby("word", sort=False, as_index=False).mean()
    if len(rated) < FEWEST_WORDS:
        raise CredmechError(f"{path} has {len(rated)} words; a fit takes at least {FEWEST_WORDS}.")
    for name in RATINGS:
        if rated[name].nunique() == 1:
            raise CredmechError(f"Every word of {path} has the same {name}.")
    name = "the built-in list, which is model-labelled" if path is None else table.attrs["name"]
    return Lexicon(rated, name)
