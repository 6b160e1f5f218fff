"""Check that the source direction is more than valence and arousal.

python experiments/authority/5_affect.py [MODEL] [--out DIR] [--questions FILE]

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
    lexicon = authority.read_lexicon()  # Or the path of NRC-VAD or the Warriner norms.
    results = authority.run_study(
        cm.load(model),
        out,
        SETTINGS,
        experiments=["affect"],
        questions=authority.read_questions(questions, SETTINGS.seed),
        lexicon=lexicon,
    )
    tables = authority.tables(results)
    for name in ["affect"]:
        print(tables[name].to_string(index=False) if name in tables else f"No table of {name}.")
    print(f"The report is {out}/report.html")


if __name__ == "__main__":
    typer.run(main)
