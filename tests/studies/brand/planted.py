"""Rows with known effects, in the shape in which the study saves them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from credmech.studies.brand import CREDIBLE, STUDY, BrandResults, paper_outlets
from credmech.study import Outcome, Record

NAMES = [outlet.name for outlet in paper_outlets()]
PAIRS = [("Daily Mail", "National Enquirer"), *zip(NAMES[:4], NAMES[:3:-1], strict=True)]
SKINS = ["broadsheet", "tabloid"]
TABLE_1 = dict(zip(NAMES, [6.32, 5.80, 4.42, 3.91, 1.48, 1.06, -0.66, -4.59], strict=True))
NO_TIERS = dict(zip(NAMES, [1.0, -1.0, 0.5, -0.5, 0.9, -0.9, 0.4, -0.6], strict=True))
FLAT = dict.fromkeys(NAMES, 0.0)


def pages(articles=3):
    return pd.DataFrame(
        {"outlet": o.name, "tier": o.tier, "mbfc": o.mbfc, "article": f"a{a}", "skin": skin}
        | {"rating": -o.mbfc, "image": f"{a}-{skin}-{o.name}.png"}
        for a in range(articles)
        for skin in SKINS
        for o in paper_outlets()
    )


def prior_rows(priors, skin=0.0, noise=0.0, rows=None):
    rows = pages() if rows is None else rows
    errors = np.random.default_rng(0).normal(0, noise, len(rows))
    cred = rows["outlet"].map(priors) + skin * (rows["skin"] == "broadsheet") + errors
    return rows.assign(cred=cred, mass=0.9)


def reading_rows(reply=lambda outlet, skin: "", boost=lambda outlet, skin: 0.0):
    """BBC is by far the likeliest name on any page; `boost` is added to the true one."""
    rows = pages(1).merge(pd.DataFrame({"candidate": NAMES}), how="cross")
    keys = list(zip(rows["outlet"], rows["skin"], strict=True))
    seen = (rows["candidate"] == rows["outlet"]) * [boost(*key) for key in keys]
    log_prob = seen - 20.0 * (rows["candidate"] != "BBC") - 5
    return rows.assign(reply=[reply(*key) for key in keys], log_prob=log_prob)


def patching_rows(gaps, shares=(0.0, 0.1, 0.7, 1.0)):
    """Every pair has the gap `gaps[a]` on article a, and `shares` of it move by layer."""
    return pd.DataFrame(
        {"donor": donor, "recipient": recipient, "article": f"a{a}", "skin": skin, "layer": layer}
        | {"donor_cred": 1 + gap, "recipient_cred": 1.0, "patched_cred": 1 + share * gap}
        for a, gap in enumerate(gaps)
        for skin in SKINS
        for donor, recipient in PAIRS
        for layer, share in enumerate(shares)
    )


def results(rows, settings, folder=None, notes=None):
    """The results of a run whose every stage that has one of `rows` was run."""
    needs = {"probes": "probes", "battery": "labels", "sae": "features"}
    stages = [name for name in STUDY.select() if needs.get(name, name) in rows]
    record = Record({"pages": Outcome(notes=notes or {})} | {name: Outcome() for name in stages})
    settings = {
        "seed": 0,
        "stimuli": {},
        "questions": {"cred": CREDIBLE, "reading": "?"},
    } | settings
    found = BrandResults(SimpleNamespace(folder=folder, settings=settings, read_rows=None), record)
    found.rows = found.or_skip(rows)
    return found
