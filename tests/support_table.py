"""The table of tested families in docs/new-models.md, from `check` on each."""

from functools import cache

import credmech as cm
from tests.support import shared
from tests.tiny import FAMILIES, UNSEEN

REAL = {"smolvlm": "SmolVLM-256M-Instruct", "llama": "SmolLM2-135M-Instruct", "gpt2": "GPT-2"}
REAL |= {"olmo2": "OLMo-2-0425-1B-Instruct"}
"""The checkpoints of tests/test_real_models.py, and the one that test_large_model.py has met."""


@cache
def checked(name):
    return cm.check(shared(name))


def row(name):
    report, family = checked(name), (FAMILIES | UNSEEN)[name]
    sites = report.sites.groupby("site", sort=False)["found"]
    nowhere = ", ".join(site for site, ok in sites if not ok.any())
    partly = ", ".join(site for site, ok in sites if ok.any() and not ok.all())
    lacking = ", and ".join(filter(None, [nowhere, partly and f"in some layers {partly}"]))
    exact = report.shortcuts.query("exact == 'yes'")["shortcut"]
    cells = [
        family.title,
        "yes" if family.vision else "no",
        "all" + (f" but {lacking}" if lacking else ""),
        ", ".join(exact),
        REAL.get(name, "no"),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Family | Images | Sites | Exact shortcuts | Real weights |\n|---|---|---|---|---|")
    print(*map(row, FAMILIES | UNSEEN), sep="\n")
