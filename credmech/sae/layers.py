"""One SAE for each layer and seed: collect once, train each, measure, and write a report."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from credmech.activations.collecting import collect
from credmech.activations.corpus import Source
from credmech.activations.store import ActivationStore
from credmech.activations.streaming import Layers, Sites
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At
from credmech.readouts import LogitDiff, LogProb
from credmech.sae.report import write_layers_report
from credmech.sae.rows import as_rows
from credmech.sae.saving import CONFIG_NAME
from credmech.sae.settings import Training
from credmech.sae.stability import feature_stability
from credmech.sae.survival import evaluate_splice
from credmech.sae.training import TRAINING_VERSION, train_sae
from credmech.scoring import score
from credmech.sites import Site
from credmech.store import files
from credmech.store.csv_files import write_csv
from credmech.store.digests import digest
from credmech.store.manifest import MANIFEST_NAME
from credmech.store.outputs import writing_outputs
from credmech.store.requests import ModelState
from credmech.store.runs import open_run, read_run


def train_layers(
    model: Model,
    data: Source | str | os.PathLike[str] | Iterable[Any],
    out: files.PathLike,
    site: Sites = "resid_post",
    *,
    layers: Layers = None,
    at: At = "all",
    seeds: int = 1,
    readout: LogitDiff | LogProb | None = None,
    splice_prompts: int = 32,
    activations: files.PathLike | None = None,
    device: str | None = None,
    checkpoint_every: int | None = None,
    **training: Any,
) -> pd.DataFrame:
    """Train SAEs into `out/<site>/seed-<n>`, and return the table of `out/report.html`.

    The same call skips what is done and resumes the rest; so does one with more layers or seeds.
    Several processes share out the prompts to collect, then the SAEs to train.

    Args:
        data: As in `collect`.
        readout: Also measure how much of this survives with each SAE spliced in.
        splice_prompts: How many held-out prompts to splice on.
        activations: A folder for the stores other than `out/activations`, to share between runs.
        training: Settings for `train_sae`, such as `k`, `expansion` and `steps`.
    """
    names = [each.name for each in model.sites(site, layers)]
    asked = Training.of(**training)
    if min(seeds, splice_prompts) < 1 or not asked.held_out:
        raise CredmechError("seeds and splice_prompts must be at least 1, and held_out above 0.")
    if any("resid" in name or name.endswith("_out") for name in names):
        asked.require_width(model.d_model)
    source = data if isinstance(data, Source) else Source(data)
    if isinstance(source.data, Iterator):
        source = Source(list(source))
    # Bad data, positions or answers should show now, not after the training.
    first = list(itertools.islice(source, 2))
    if len(first) < 2:
        raise CredmechError("The data holds fewer than two prompts, so none can be held out.")
    model.positions(first[0], at)
    if readout is not None:
        if not isinstance(readout, LogitDiff | LogProb) or not all(
            isinstance(answer, str) for answer in vars(readout).values()
        ):
            raise CredmechError(
                "Give a LogitDiff or LogProb with the same answers for all prompts."
            )
        score(model, first[0], readout)

    state = ModelState.of(model)
    settings = {
        "sae_version": TRAINING_VERSION,
        "model": state.description,
        "at": repr(at),
        **{name: value or "default" for name, value in dataclasses.asdict(asked).items()},
        "aux_weight": asked.aux_weight,
    }
    with open_run(out, "sae", settings) as run:
        stores = _stores(model, source, names, at, Path(activations or run.folder / "activations"))
        store = stores[names[0]]
        held_out = as_rows(store, names[0]).held_out(asked.held_out).nonzero()[0]
        chosen = set(held_out[:: -(-len(held_out) // splice_prompts)].tolist())
        prompts = [prompt for number, prompt in enumerate(source) if number in chosen]

        options: dict[str, Any] = {"device": device, "checkpoint_every": checkpoint_every}

        def folder(name: str, seed: int) -> Path:
            return run.folder / name / f"seed-{seed}"

        def trained(name: str, seed: int) -> Any:
            where = folder(name, seed)
            return train_sae(stores[name], name, seed=seed, out=where, **options, **training)

        def note(name: str) -> str:
            """Other prompts, answers or SAEs are measured anew, under another name."""
            configs = [folder(name, seed) / CONFIG_NAME for seed in range(seeds)]
            return f"{name}-{digest([prompts, readout, stores[name], configs])[:24]}"

        def measured(name: str) -> list[dict[str, Any]]:
            saes = [trained(name, seed).to(model.device) for seed in range(seeds)]
            table = evaluate_splice(model, saes, prompts, stores[name], at, readout)
            table["shared"] = feature_stability(saes).shared() if seeds > 1 else float("nan")
            return table.to_dict("records")

        def summarize() -> None:
            rows = [
                _row(trained(name, seed).cfg.metadata) | more
                for name in names
                for seed, more in enumerate(run.read_note(note(name)))
            ]
            last = trained(names[-1], 0).cfg.metadata.training
            shown = {**settings, **last, "readout": repr(readout)}
            del shown["seed"]
            counts = {"all": store.n_prompts, "held_out": len(held_out), "spliced": len(prompts)}
            run.write_note("summary", {"saes": rows, "prompts": counts, "settings": shown})
            write_outputs(run.folder)

        run.share(itertools.product(names, range(seeds)), lambda job: trained(*job))
        with model.remember():
            run.share(names, lambda n: run.note(note(n), partial(measured, n), depends_on=state))
        run.once(summarize)
        return pd.DataFrame(run.read_note("summary")["saes"])


def write_outputs(folder: files.PathLike) -> None:
    """Write `saes.csv` and `report.html` for the last call that finished in `folder`. No model."""
    run = read_run(folder)
    summary = run.read_note("summary")
    table = pd.DataFrame(summary["saes"])
    with writing_outputs(run.folder) as drafts:
        write_csv(table, drafts / "saes.csv")
        write_layers_report(drafts / "report.html", table, summary["prompts"], summary["settings"])


def _stores(
    model: Model, source: Source, names: list[str], at: At, folder: Path
) -> dict[str, ActivationStore]:
    """Each site's store: one that an earlier run began, or a new one for all the other sites."""
    begun = [path.parent for path in sorted(folder.glob(f"*/{MANIFEST_NAME}"))]
    plan = {path: read_run(path).settings["sites"] for path in begun}
    if new := [name for name in names if not any(name in sites for sites in plan.values())]:
        plan[folder / new[0]] = new
    stores: dict[str, ActivationStore] = {}
    for path, sites in plan.items():
        if set(sites) & set(names):
            stores |= dict.fromkeys(sites, collect(model, source, sites, out=path, at=at))
    return stores


def _row(metadata: Any) -> dict[str, Any]:
    quality = {name: float("nan") if v is None else v for name, v in metadata.held_out.items()}
    return {
        "site": metadata.hook_name,
        "layer": Site.parse(metadata.hook_name).layer,
        "seed": metadata.training["seed"],
        "training_rows": metadata.training_rows,
        "held_out_rows": quality["rows"],
        **{name: quality[name] for name in ("fvu", "fvu_all", "outliers", "l0")},
        "dead": metadata.dead,
    }
