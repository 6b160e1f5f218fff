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

CORE = {
    "Core: measure": "load wrap check Prompt LogitDiff LogProb measure score top_tokens cache",
    "Core: localize": "patch knock_out direct_effects logit_lens attention Region load_result",
    "Core: intervene": """diff_of_means random_directions steer ablate zero replace block_attention
        transform sweep sweep_steering generate""",
    "Core: sparse autoencoders": "collect train_sae load_sae top_examples feature_effects clamp",
}
# Every other public name goes under the topic of the subpackage or module that defines it.
TOPIC_OF_MODULE = {
    "model": "Models and generation",
    "checking": "Models and generation",
    "store": "Models and generation",
    "sites": "Sites and positions",
    "positions": "Sites and positions",
    "prompts": "Models and generation",
    "readouts": "Scoring",
    "scoring": "Scoring",
    "generation": "Models and generation",
    "activation_cache": "Activations",
    "activations": "Activations",
    "patching": "Patching and the logit lens",
    "attending": "Attention",
    "circuits": "Paths and circuits",
    "probes": "Probes",
    "directions": "Directions",
    "edits": "Edits",
    "learning": "Learning and exporting edits",
    "exporting": "Learning and exporting edits",
    "comparing": "Two models",
    "sae": "Sparse autoencoders",
    "studies": "Sparse autoencoders",
    "results": "Results and errors",
    "errors": "Results and errors",
    "stats": "Statistics",
    "study": "Your own studies",
    "endpoints": "Your own studies",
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


def topics() -> dict[str, list[str]]:
    """Return every public name once, under its topic."""
    by_topic = {topic: names.split() for topic, names in CORE.items()}
    core = {name for names in by_topic.values() for name in names}
    by_topic |= {topic: [] for topic in TOPIC_OF_MODULE.values()}
    for name in sorted(PUBLIC.keys() - core):
        module = PUBLIC[name].__module__.split(".")[1]
        by_topic[TOPIC_OF_MODULE[module]].append(name)
    return by_topic


def reference() -> str:
    index = ["| Topic | Names |", "|---|---|"]
    sections = []
    for topic, names in topics().items():
        anchor = topic.lower().replace(":", "").replace(" ", "-")
        index.append(f"| [{topic}](#{anchor}) | {', '.join(f'`{name}`' for name in names)} |")
        sections.append(f"## {topic}\n")
        sections += [entry(name, PUBLIC[name]) for name in names]
    return "\n".join([INTRO, *index, "", *sections])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
