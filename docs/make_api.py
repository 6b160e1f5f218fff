"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
from pathlib import Path
from typing import Any

import credmech
from credmech import stats, study

PAGE = Path(__file__).with_name("api.md")
INTRO = """# API reference

Made from the docstrings by `python docs/make_api.py`. Every name is an attribute of `credmech`,
except those of `credmech.stats` and `credmech.study`. The studies' functions are on their own
pages.
"""


def signature(function: Any) -> str:
    """The parameters with their defaults. Types and shapes are in the source."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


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
    sections: dict[str, list[str]] = {}
    for owner, prefix in ((credmech, ""), (stats, "stats."), (study, "study.")):
        for name in sorted(owner.__all__, key=str.lower):
            item = getattr(owner, name)
            area = item.__module__.split(".")[1]
            sections.setdefault(area, []).append(entry(prefix + name, item))
    parts = [f"## {area}\n\n" + "\n".join(entries) for area, entries in sorted(sections.items())]
    return "\n".join([INTRO, *parts])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
