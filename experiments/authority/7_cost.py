"""What each removal costs in accuracy, and in corrections by a cue that is right.

python experiments/authority/7_cost.py [MODEL] [--out DIR] [--questions FILE]

The scripts here can share a folder: each reuses the baseline and the directions that it finds.
"""

from typing import Annotated

import typer

import credmech as cm
from credmech.studies import authority

SETTINGS = authority.Settings(seed=0, sizes=authority.Sizes())


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    out: str = "runs/authority",
    questions: str | None = None,
) -> None:
    results = authority.run_study(
        cm.load(model),
        out,
        SETTINGS,
        experiments=["cost"],
        questions=authority.read_questions(questions, SETTINGS.seed),
    )
    tables = authority.tables(results)
    for name in ["cost"]:
        print(tables[name].to_string(index=False) if name in tables else f"No table of {name}.")
    print(f"The report is {out}/report.html")


if __name__ == "__main__":
    typer.run(main)
