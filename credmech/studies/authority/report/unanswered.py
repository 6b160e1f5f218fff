"""What the report says of an endpoint's replies that hold no answer, and of what it was sent."""

from collections.abc import Iterator

import pandas as pd

from credmech.endpoints.completions import UNANSWERED
from credmech.report import Block, Table, Verdict
from credmech.studies.authority.report.results import Results


def counts(results: Results) -> pd.DataFrame:
    """By condition: the prompts that were asked, and those that got no answer."""
    rows = results.replies
    kinds = {name: rows["outcome"] == name for name in UNANSWERED.values()}
    table = pd.DataFrame({"asked": 1, **kinds}).groupby([rows["experiment"], rows["condition"]])
    return table.sum().reset_index()


def on_unanswered(results: Results) -> Iterator[Block]:
    """A warning with the counts, if there is any such reply."""
    table = counts(results)
    blocked, calls = (int(table[name].sum()) for name in UNANSWERED.values())
    if not blocked + calls:
        return
    lost = table[list(UNANSWERED.values())].sum(axis=1)
    table = table[lost > 0]
    each = [f"{row.condition} {lost[n]} of {row.asked}" for n, row in table.iterrows()]
    what = [f"the endpoint blocked {blocked}"] if blocked else []
    what += [f"the model called a tool on {calls}"] if calls else []
    yield Verdict(
        f"Of {len(results.replies)} prompts, {' and '.join(what)}.",
        f"By condition: {'; '.join(each)}. They are not graded. The source and user cues are "
        "compared on the items with an answer under both, and so are the carriers; in the tables "
        "of wordings, each rate is over its own answered items. The rates say nothing of the items "
        "left out.",
        "warning",
    )
    yield Table(table, "Prompts with no answer to grade", folded=True, name="unanswered")


def on_requests(results: Results) -> Iterator[str]:
    """The fields that were sent, for how many replies."""
    for sent, count in results.replies["sent"].value_counts(sort=False).items():
        yield f"{count} replies were asked with {sent or 'fields that were not recorded'}."
