"""A small result of each kind. `python -m tests.results.make` saves those that have no file yet.

The files stand for what users have saved, so none is ever written again.
"""

from math import inf, nan
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import credmech as cm
from credmech.model.sites.graph import Graph
from credmech.probes import ClassifierProbe, RidgeProbe
from credmech.results.files import FORMAT_VERSION
from credmech.sae.features.effects import FeatureEffects
from credmech.sae.features.examples import Examples
from credmech.sae.features.ranking import Ranking
from credmech.sae.quality import Quality
from credmech.sae.stability import Stability

SITE = "blocks.1.hook_resid_post"


def results():
    labels = pd.DataFrame(
        {
            "article": ["a", "b", "a"],
            "tier": pd.Categorical(["high", "low", None], ["low", "high"], ordered=True),
            "rating": pd.array([1, None, 3], dtype="Int8"),
        }
    )
    values = torch.tensor([[1.0, 2.0, 4.0], [0.5, -1.0, 3.0]])
    mass, origin = torch.full([2, 3], nan), cm.Origin("tiny", {"embed": (0.5, -1.0)})
    page = Image.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3))
    regions = values.T[:, None].clone()
    boxes = torch.tensor([[0, 0, 3, 4], [3, 0, 6, 4], [nan] * 4])
    placed = torch.cat([torch.tensor([[0], [0], [-1]]), boxes], 1)
    sites = {"site": [SITE], "layer": [1]}
    measures = ("accuracy", "control_accuracy", "selectivity", "new_group_accuracy")
    ends = {"": 0.5, "_low": nan, "_high": nan}
    accuracies = {name + end: [value] for name in measures for end, value in ends.items()}
    steered = {"layer": 1, "strength": 2.0, "prompt": [0, 1, 2], "score": [1.0, 2.0, 4.0]}
    features = {
        "feature": [7],
        "r": [0.9],
        "r_held_out": [nan],
        "p_held_out": [nan],
        "fires": [1.0],
    }
    matches = {"sae": [0], "feature": [1], "other": [1], "match": [4], "cosine": [0.8]}
    example = {"feature": [7], "activation": [1.5], "prompt": [2], "row": [2], "text": ["⟦猫⟧"]}
    graph = Graph((1,), (False,))
    reply = cm.Reply(" Yes", (3, 4), finished=True, thinking=False, answer=" Yes")
    probe = cm.Probe(SITE, values[0], 0.5, origin, classes=("honest", "lie"))
    auroc = {"auroc": [0.9], "low": [0.8], "high": [1.0]}
    words = {
        "effect": ["promotes", "suppresses"],
        "rank": 0,
        "word": [" a", "b"],
        "logit": [1.0, -1.0],
    }
    return {
        "learned_edit": cm.LearnedEdit(
            cm.steer(cm.Direction(SITE, values[0], origin), 2.0, ["last", slice(1, 3)]),
            pd.DataFrame({"epoch": [1, 2], "loss": [0.7, 0.5], "kl": nan}),
        ),
        "subspace": cm.Subspace(
            [cm.Direction(SITE, row, origin) for row in torch.eye(3)[:2]],
            pd.DataFrame(
                {"condition": ["learned"], "split": "held out", "pairs": 4, "score": 1.0}
            ).assign(accuracy=0.75, low=0.3, high=0.95),
            [0, 2, 5, 6],
            values[0],
        ),
        "activations": cm.Activations(
            {SITE: values.T, "blocks.0.hook_resid_post": [values[:1], values, values[1:]]},
            origin,
            2,
            {SITE: values.T / 2},
            labels=labels,
        ),
        "attention": cm.Attention(
            [0, 2],
            "attention from last to image",
            [[1, 2, 3]] * 3,
            [torch.stack([values, values.flip(0)]).mul(n).softmax(-1) / 2 for n in range(3)],
            [[page], [page], []],
            [placed, placed, placed[[2, 2, 2]]],
            labels,
            "article",
        ),
        "check": cm.Check(
            "tiny",
            pd.DataFrame({"site": ["z"], "found": [True]}),
            pd.DataFrame(),
            pd.DataFrame(),
            ["a note"],
            [],
        ),
        "circuit": cm.Circuit(
            graph,
            origin,
            graph.edges,
            graph.edges * -0.5,
            [0, 2, 5],
            values[0],
            values[1],
            [4, 8],
            values / 2,
            values / 4,
            [0, 1, 2],
            [graph.edges.tril(-1), graph.edges],
        ),
        "classifier_probe": ClassifierProbe(pd.DataFrame(sites | accuracies), chance=0.5),
        "direct_effects": cm.DirectEffects(
            "z", regions, values[0], {"biases": values[1]}, labels, "article"
        ),
        "direction_sweep": cm.DirectionSweep(
            pd.DataFrame(steered | {"baseline": 1.0, "mass": 0.5}),
            torch.tensor([[4 / 3]]),
            labels,
            "article",
        ),
        "examples": Examples(pd.DataFrame(example), {2: page}),
        "feature_effects": FeatureEffects(
            [2, 0], values, values > 0, values[:, 0] / 2, values[0], values[1], labels, "article"
        ),
        "fit": cm.Fit(cm.Direction(SITE, values[0], origin), r2=-inf),
        "lens": cm.Lens([0, 1], 2, values, mass, labels, "article"),
        "lens_map": cm.LensMap(
            [0, 1],
            2,
            [[1, 2, 3]],
            [["<image>", "<image>", "?"]],
            [torch.ones(2, 3, 1, dtype=torch.long)],
            [values[..., None].softmax(1)],
            {1: " cat"},
            [],
            [torch.zeros(2, 3, 0)],
            [values],
            [mass],
            labels[:1],
            [[page]],
            [torch.tensor([0, 0, -1])],
            [boxes],
        ),
        "passage_effects": cm.PassageEffects(
            pd.DataFrame({"prompt": [0, 1, 2], "passage": "doc", "effect": [1.0, 2.0, -1.0]}),
            labels,
            "article",
        ),
        "patch": cm.PatchResult(
            "resid_pre",
            2,
            {"layer": [0], "region": [0, 1]},
            values[0],
            values[0],
            regions,
            regions / 8,
            ["left", "right"],
            undefined="transfer is undefined",
            page=(page, (1, 2)),
            pair_labels=labels,
            groups="article",
        ),
        "probe": probe,
        "probes": cm.Probes({SITE: probe}, pd.DataFrame(sites | auroc)),
        "quality": Quality(fvu=nan, fvu_all=0.25, outliers=0.0, l0=4.0, unused=0.5, rows=3),
        "ranking": Ranking(pd.DataFrame(features), -0.5, np.array([True, False]), values[:, :1]),
        "replies": cm.Replies({(1, 0.5): [reply] * 3, None: [reply] * 3}, labels),
        "ridge_probe": RidgeProbe(
            pd.DataFrame(sites | {"r2": [0.5], "low": [nan], "high": [nan]}),
            pd.DataFrame(sites | {"row": [0], "fold": [0], "target": [1.0], "prediction": [0.5]}),
        ),
        "scores": cm.Scores([("steer", 1, 0.5), 2], values, mass, labels, "article"),
        "stability": Stability(pd.DataFrame(matches | {"mutual": [True]})),
        "words": cm.Words(SITE, pd.DataFrame(words)),
    }


if __name__ == "__main__":
    for kind, result in results().items():
        path = Path(__file__).with_name(f"version{FORMAT_VERSION}") / f"{kind}.safetensors"
        if not path.exists():
            result.save(path)
