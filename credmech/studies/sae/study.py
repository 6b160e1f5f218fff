"""One SAE for each layer and seed: collect once, train each, measure, and write a report."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import credmech as cm
from credmech import collect as collect_store
from credmech import train_sae
from credmech.activations.streaming import Sites
from credmech.arguments import Indices, as_flag, as_whole
from credmech.positions import At, as_at, at_to_json
from credmech.sae.devices import training_device
from credmech.sae.rows import as_rows
from credmech.sae.saving import CONFIG_NAME, has_sae
from credmech.sae.survival import measure_splice
from credmech.sae.training.job import TRAINING_VERSION, load_from_run
from credmech.sae.training.one_pass import DataSurvey, train_in_one_pass
from credmech.sae.training.overlap import first_position, seen_in
from credmech.sae.training.settings import Training
from credmech.store import files, processes
from credmech.store.digests import digest
from credmech.store.manifest import MANIFEST_NAME
from credmech.store.requests import ModelState
from credmech.store.runs import read_run
from credmech.studies.sae import report
from credmech.study import Study, StudyRun, Workload
from credmech.study.study import IMAGE_BYTES

PAGE_NAME = "features.html"
_MAX_SEEDS = 1000


class Collected(NamedTuple):
    """Each site's store. With a `survey`, the stores have only its held-out prompts."""

    stores: dict[str, cm.ActivationStore]
    survey: DataSurvey | None


@dataclasses.dataclass(frozen=True)
class _SAESettings:
    data: cm.Source
    sites: list[str]
    at: At
    seeds: int
    readout: cm.LogitDiff | cm.LogProb | None
    splice_prompts: int
    activations: files.PathLike | None
    store: bool
    device: str | None
    checkpoint_every: int | None
    training: dict[str, Any]


def train_layers(
    model: cm.Model,
    data: cm.Source | str | os.PathLike[str] | Iterable[Any],
    out: files.PathLike,
    site: Sites = "resid_post",
    *,
    layers: Indices = None,
    at: At = "all",
    seeds: int = 1,
    readout: cm.LogitDiff | cm.LogProb | None = None,
    splice_prompts: int = 32,
    activations: files.PathLike | None = None,
    store: bool = True,
    device: str | None = None,
    checkpoint_every: int | None = None,
    only: str | Collection[str] | None = None,
    k: int = Training.k,
    expansion: int = Training.expansion,
    batch_size: int | None = None,
    steps: int | None = None,
    lr: float | None = None,
    held_out: float = Training.held_out,
    aux_weight: float = Training.aux_weight,
    dead_after: int | None = None,
) -> pd.DataFrame:
    """Train SAEs into `out/<site>/seed-<n>`, and return the table of `out/report.html`.

    Each gets a `features.html` there, which the report links to.
    The same call skips what is done and resumes the rest; so does one with more layers or seeds.
    Several processes share out the prompts to collect, then the SAEs to train.

    Args:
        data: As in `collect`.
        readout: Also measure how much of this survives with each SAE spliced in.
        splice_prompts: How many held-out prompts to splice on.
        activations: A folder for the stores other than `out/activations`, to share between runs.
        store: False keeps only the held-out rows on disk. All SAEs then train side by side, from
            the model, by default in one pass over the data.
        only: Stages to run, with those that they need: "collect", "train", "splice" and
            "features". Without "splice", the table is empty.
        k: This and the keywords after it are those of `train_sae`.
    """
    source = data if isinstance(data, cm.Source) else cm.Source(data)
    if isinstance(source.data, Iterator):
        source = cm.Source(list(source))
    if checkpoint_every is not None:
        checkpoint_every = as_whole(checkpoint_every, "checkpoint_every", 1)
    settings = _SAESettings(
        data=source,
        sites=[resolved.name for resolved in model.sites(site, layers)],
        at=as_at(at),
        seeds=as_whole(seeds, "seeds", 1, _MAX_SEEDS),
        readout=readout,
        splice_prompts=as_whole(splice_prompts, "splice_prompts", 1),
        activations=activations,
        store=as_flag(store, "store"),
        device=device,
        checkpoint_every=checkpoint_every,
        training=dict(
            k=k, expansion=expansion, batch_size=batch_size, steps=steps, lr=lr, held_out=held_out,
            aux_weight=aux_weight, dead_after=dead_after,
        ),
    )  # fmt: skip
    results = STUDY.run(model, out, settings, only)
    return results.tables["saes"] if "splice" in STUDY.select(only) else pd.DataFrame()


def design(model: cm.Model, settings: _SAESettings) -> Training:
    """Check the data, positions, answers and device before any training; return the settings."""
    training, readout = Training.of(**settings.training), settings.readout
    training_device(settings.device)
    if not training.held_out:
        raise cm.CredmechError("held_out must be above 0, since the SAEs are measured on it.")
    sites = [cm.Site.parse(name) for name in settings.sites]
    if len({site.in_encoder for site in sites}) > 1:
        raise cm.CredmechError("Train the image encoder's SAEs and the decoder's in separate runs.")
    if any(site.spec.in_stream and not site.in_encoder for site in sites):
        training.require_width(model.d_model)
    first = list(itertools.islice(settings.data, 2))
    if len(first) < 2:
        raise cm.CredmechError("The data holds fewer than two prompts, so none can be held out.")
    model.prompt_encoder.encode(first[0]).positions_in(sites[0], settings.at)
    if readout is not None:
        if not isinstance(readout, cm.LogitDiff | cm.LogProb) or not all(
            isinstance(answer, str) for answer in vars(readout).values()
        ):
            raise cm.CredmechError(
                "Give a LogitDiff or LogProb with the same answers for all prompts."
            )
        cm.score(model, first[0], readout)
    return training


def collect(run: StudyRun) -> Collected:
    """Resume the stores that earlier runs began, and collect all other sites in one new store."""
    names, at, data, survey = run.settings.sites, run.settings.at, run.settings.data, None
    if not run.settings.store:
        survey = DataSurvey.of(run.model, data, cm.Site.parse(names[0]), at, run.design.held_out)
    folder = Path(run.settings.activations or run.folder / "activations")
    begun = [path.parent for path in sorted(folder.glob(f"*/{MANIFEST_NAME}"))]
    plan = {path: read_run(path).settings["sites"] for path in begun}
    if new := [name for name in names if not any(name in sites for sites in plan.values())]:
        free = (folder / f"pass-{n}" for n in itertools.count(1))
        plan[next(path for path in free if path not in plan)] = new
    stores: dict[str, cm.ActivationStore] = {}
    for path, sites in plan.items():
        if set(sites) & set(names):
            prompts = survey.held_out_prompts() if survey else data
            store = collect_store(run.model, prompts, sites, out=path, at=at)
            stores |= dict.fromkeys(sites, store)
    return Collected(stores, survey)


def train(run: StudyRun, collect: Collected) -> None:
    """Train an SAE for each site and seed."""
    settings, (stores, survey) = run.settings, collect
    folders = {job: _folder(run, *job) for job in _sites_and_seeds(run)}
    options = {"device": settings.device, "checkpoint_every": settings.checkpoint_every}

    def from_store(job: tuple[str, int]) -> None:
        site, seed = job
        train_sae(stores[site], site, seed=seed, out=folders[job], **options, **settings.training)

    def from_model(batch: list[tuple[str, int]]) -> None:
        assert survey
        batch_folders = {job: folders[job] for job in batch}
        device, every = training_device(settings.device), settings.checkpoint_every
        train_in_one_pass(run.model, survey, stores, batch_folders, run.design, device, every)

    def remove_stale_pages(_: Path) -> None:
        for folder in folders.values():
            if not has_sae(folder):
                (folder / PAGE_NAME).unlink(missing_ok=True)

    run.write(remove_stale_pages)
    if survey:
        jobs, size = list(folders), processes.even_chunk_size(len(folders), len(folders))
        batches = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        run.share(batches, from_model, uses_model=True)
    else:
        run.share(folders, from_store)


def splice(run: StudyRun, collect: Collected, train: None) -> None:
    """Measure the model with each SAE spliced in, on some held-out prompts."""
    settings, model, seeds = run.settings, run.model, range(run.settings.seeds)
    (stores, survey), site, state = collect, settings.sites[0], ModelState.of(model)
    stored = as_rows(stores[site], site)
    mask = survey.held_out if survey else stored.held_out(run.design.held_out)
    held_out = mask.nonzero()[0]
    step = -(-len(held_out) // settings.splice_prompts)
    chosen = set(held_out[::step].tolist())
    prompts = [prompt for number, prompt in enumerate(settings.data) if number in chosen]

    # For "all" or a slice, use the SAE's default, which spares special tokens.
    at = None if settings.at == "all" or isinstance(settings.at, slice) else settings.at

    def note_name(name: str) -> str:
        """Each site has its own note, so that adding layers measures none again."""
        configs = [_folder(run, name, seed) / CONFIG_NAME for seed in seeds]
        return f"{name}-{digest([prompts, settings.readout, stores[name], configs, at])[:24]}"

    @cache
    def seen_until() -> list[int]:
        counts = survey.n_seen if survey else seen_in(stored, mask)
        start = first_position(stored.token_info) or 0
        return [count and start + count for count in counts[::step].tolist()]

    def spliced(name: str) -> list[dict[str, Any]]:
        saes = [_load_sae(run, name, seed).to(model.device) for seed in seeds]
        arguments = prompts, stores[name], at, settings.readout
        table = pd.DataFrame(measure_splice(model, saes, *arguments, seen_until=seen_until()))
        table["shared"] = cm.feature_stability(saes).shared() if len(saes) > 1 else float("nan")
        return table.to_dict("records")

    def save(name: str) -> None:
        run.saved.note(note_name(name), partial(spliced, name), depends_on=state)

    def summarize(_: Path) -> None:
        rows = [
            _training_figures(_load_sae(run, name, seed).cfg.metadata) | measures
            for name in settings.sites
            for seed, measures in enumerate(run.saved.read_note(note_name(name)))
        ]
        last = _load_sae(run, settings.sites[-1], 0).cfg.metadata.training
        counts = {"all": len(mask), "held_out": len(held_out), "spliced": len(prompts)}
        recorded = {**last, "readout": repr(settings.readout)}
        run.saved.write_note("summary", {"saes": rows, "prompts": counts, "settings": recorded})

    with model.remember(IMAGE_BYTES):
        run.share(settings.sites, save, uses_model=True)
    run.write(summarize)
    run.note("summary", run.saved.read_note("summary"))


def features(run: StudyRun, collect: Collected, train: None) -> None:
    """Write each SAE's feature page, from all the rows in its store."""

    def write(job: tuple[str, int]) -> None:
        if not (page := _folder(run, *job) / PAGE_NAME).exists():
            sae, device = _load_sae(run, *job), run.settings.device
            examples = cm.top_examples(sae, collect.stores[job[0]], model=run.model, device=device)
            if collect.survey:
                examples = _renumbered(examples, collect.survey.held_out.nonzero()[0].tolist())
            run.saved.once(lambda: examples.save(page))

    run.share(_sites_and_seeds(run), write, uses_model=True)
    pages = {
        f"{site}, seed {seed}": (_folder(run, site, seed) / PAGE_NAME).relative_to(run.folder)
        for site, seed in _sites_and_seeds(run)
    }
    run.note("pages", [[name, path.as_posix()] for name, path in pages.items()])


def _renumbered(examples: cm.Examples, numbers: list[int]) -> cm.Examples:
    """Examples from the held-out prompts, under those prompts' numbers in the whole data."""
    changed: dict[str, Any] = {"about": f"{examples.about} that were held out"}
    for name in ("table", "weaker", "marks"):
        table = getattr(examples, name)
        changed[name] = table.assign(prompt=table["prompt"].map(numbers.__getitem__))
    for name in ("pictures", "other_pictures"):
        changed[name] = {numbers[n]: images for n, images in getattr(examples, name).items()}
    return dataclasses.replace(examples, **changed)


def _describe(model: cm.Model, settings: _SAESettings, training: Training) -> dict[str, Any]:
    """What identifies the run. Layers and seeds are left out, so that more can be added."""
    return {
        "sae_version": TRAINING_VERSION,
        "model": model.describe(),
        "at": repr(settings.at),
        **{name: value or "default" for name, value in dataclasses.asdict(training).items()},
        "aux_weight": training.aux_weight,
        **({} if settings.store else {"store": False}),
    }


def _workload(model: cm.Model, settings: _SAESettings, training: Training, notes: Any) -> Workload:
    sites, seeds = len(settings.sites), settings.seeds
    return Workload(f"SAEs to train: {sites * seeds}, which is {seeds} for each of {sites} sites.")


def _folder(run: StudyRun, name: str, seed: int) -> Path:
    return run.folder / name / f"seed-{seed}"


def _sites_and_seeds(run: StudyRun) -> list[tuple[str, int]]:
    return list(itertools.product(run.settings.sites, range(run.settings.seeds)))


def _load_sae(run: StudyRun, name: str, seed: int) -> Any:
    folder = _folder(run, name, seed)
    sae = load_from_run(read_run(folder), folder)
    sae.cfg.metadata.credmech_at = at_to_json(run.settings.at)  # An older SAE does not say.
    return sae


def _training_figures(metadata: Any) -> dict[str, Any]:
    quality = {name: float("nan") if v is None else v for name, v in metadata.held_out.items()}
    return {
        "site": metadata.hook_name,
        "layer": cm.Site.parse(metadata.hook_name).layer,
        "seed": metadata.training["seed"],
        "training_rows": metadata.training_rows,
        "held_out_rows": quality["rows"],
        **{name: quality[name] for name in ("fvu", "fvu_all", "outliers", "l0")},
        "dead": metadata.dead,
    }


STUDY = Study(
    "sae",
    "TopK SAEs",
    design,
    [collect, train, splice, features],
    [report.summary, report.pages, report.curves],
    describe=_describe,
    results=report.SAEResults,
    workload=_workload,
    image_bytes=0,  # Each image is encoded once, so caching would only take memory.
)
