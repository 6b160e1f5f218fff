"""Run a recipe as a reader would, with some of its constants edited."""

import re
from pathlib import Path

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def run_recipe(name, **constants):
    """Give its variables. Each of `constants` is the new text after `NAME = ` on its line."""
    path = EXPERIMENTS / f"{name}.py"
    text = path.read_text("utf-8")
    for constant, value in constants.items():
        (line,) = re.findall(rf"^{constant} = .*$", text, re.MULTILINE)
        text = text.replace(line, f"{constant} = {value}", 1)
    variables = {"__name__": "__main__", "__file__": str(path)}
    exec(compile(text, str(path), "exec"), variables)
    return variables
