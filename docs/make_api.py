"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
from pathlib import Path
from typing import Any

import credmech
from credmech import stats, study

PAGE = Path(__file__).with_name("api.md")
INTRO = """# API reference

`python docs/make_api.py` writes this page from the docstrings. The core names, which
[the guide](guide/1-measure.md) teaches, come first, and the rest follow by topic. Each is an
attribute of `credmech`, except those that begin with `stats.` or `study.`. The functions of the
[brand](brand.md) and [source-authority](authority.md) studies are on their own pages.
"""

# Every public name appears once, under its topic.
TOPICS = {
    "Core: measure": "load wrap check Prompt LogitDiff LogProb measure score top_tokens cache",
    "Core: localize": "patch knock_out direct_effects logit_lens attention Region load_result",
    "Core: intervene": """diff_of_means random_directions steer ablate zero replace block_attention
        transform sweep sweep_steering generate""",
    "Core: sparse autoencoders": "collect train_sae load_sae top_examples feature_effects clamp",
    "Models": "Model Parts Origin Check cheapest_image_settings",
    "Sites and positions": "Site End",
    "Scoring": "KL Metric Scores require_mass logits token_loss",
    "Generation": "replies Replies Reply",
    "Activations": """Activations mean_activations iter_cache Cached overlay Source open_store
        ActivationStore""",
    "Patching and the logit lens": "PatchResult patch_both patch_image plot_by_depth Lens LensMap",
    "Attention knockout": "Attention scale_attention sweep_attention",
    "Paths and circuits": "DirectEffects patch_paths find_circuit Circuit",
    "Probes": "ridge_probe classifier_probe",
    "Directions": """Direction regression_directions Fit shuffled_directions cosine orthogonalize
        orthonormalize save_directions load_directions sweep_ablation DirectionSweep""",
    "Edits": "Edit interpolate displace add_noise",
    "Training and evaluating SAEs": """train_layers save_sae bind_sae evaluate_sae evaluate_splice
        feature_stability""",
    "SAE features": "Examples FeatureEffects rank_features feature_direction splice",
    "Results and errors": "Result CredmechError",
    "Intervals": """stats.Interval stats.Band stats.t_interval stats.t_band stats.gap_interval
        stats.welch_interval stats.bootstrap stats.bootstrap_band stats.wilson stats.rate_difference
        stats.ratio stats.ratio_band stats.gap_ratio stats.tabulate stats.spread""",
    "Significance tests": """stats.Significance stats.paired_test stats.gap_test stats.spearman
        stats.pearson""",
    "Your own studies": """study.Study study.StudyRun study.Skip study.Workload study.Results
        study.Record study.Outcome study.blocks_of study.Endpoint""",
}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in {"": credmech, "stats.": stats, "study.": study}.items()
    for name in module.__all__
}


def signature(function: Any) -> str:
    """Return the parameters with their defaults. Types and shapes are in the source."""
    typed = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in typed.parameters.values() if p.name != "self"]
    return str(typed.replace(parameters=bare, return_annotation=typed.empty))


def entry(name: str, item: Any) -> str:
    called = name + signature(item) if inspect.isfunction(item) else name
    lines = [called, *(f"    {line}".rstrip() for line in (inspect.getdoc(item) or "").split("\n"))]
    for member, value in vars(item).items() if inspect.isclass(item) else ():
        value = getattr(value, "__func__", value)
        text = (
            inspect.getdoc(value)
            if inspect.isfunction(value) or hasattr(value, "__get__")
            else None
        )
        if text and not member.startswith("_"):
            shown = signature(value) if inspect.isfunction(value) else ""
            lines += ["", f"    .{member}{shown}", f"        {text.splitlines()[0]}"]
    return "### {}\n\n```text\n{}\n```\n".format(name, "\n".join(lines))


def reference() -> str:
    index = ["| Topic | Names |", "|---|---|"]
    sections = []
    for topic, listed in TOPICS.items():
        names = listed.split()
        anchor = topic.lower().replace(":", "").replace(" ", "-")
        index.append(f"| [{topic}](#{anchor}) | {', '.join(f'`{name}`' for name in names)} |")
        sections.append(f"## {topic}\n")
        sections += [entry(name, PUBLIC[name]) for name in names]
    return "\n".join([INTRO, *index, "", *sections])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
