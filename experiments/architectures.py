"""Compare credmech with plain passes on every architecture that transformers builds small.

python -m experiments.architectures [MODEL_TYPE ...]
"""

import logging
import sys
import warnings

import pandas as pd
import transformers

import credmech as cm
from credmech.engine.verify.checked import checked_on
from tests.architectures.compare import PlainPasses, differences, ragged_chats, ragged_texts
from tests.architectures.models import (
    ARCHITECTURES,
    IMAGE_TEXT,
    small_model,
    small_processor,
    small_tokenizer,
)


def outcome(model_type: str, images: bool) -> tuple[str, str]:
    """Whether it is right, wrong, refused or not built, and the cause or the shortcuts taken."""
    try:
        processor = small_processor(model_type) if images else small_tokenizer()
        hf, prompts = small_model(model_type, processor), (ragged_texts, ragged_chats)[images]()
        plain = PlainPasses(hf, processor, None)
        plain.logits(plain.inputs(prompts[0]))
    except Exception as error:
        return "not built", repr(error)
    try:
        prompts = [prompt for prompt in prompts if runs(plain, prompt)]
        model = cm.wrap(hf, processor)
        # A model may refuse the edit alone, and must still be right without it.
        if wrong := differences(model, prompts, steered=False) or differences(model, prompts):
            return "WRONG", "; ".join(wrong)
    except cm.CredmechError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "WRONG", f"it raises {error!r}"
    checked = checked_on(model)
    given_up = {shortcut for shortcut, _ in checked.refused}
    return "right", " ".join([*sorted(checked.used), *(f"-{name}" for name in sorted(given_up))])


def runs(plain: PlainPasses, prompt: cm.Prompt | str) -> bool:
    """Some models take one image only."""
    try:
        return plain.logits(plain.inputs(prompt)) is not None
    except (ValueError, RuntimeError):
        return False


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("credmech.engine").setLevel(logging.ERROR)
    rows = []
    for model_type in sys.argv[1:] or ARCHITECTURES:
        for prompts in ["text", "images"] if model_type in IMAGE_TEXT else ["text"]:
            verdict, detail = outcome(model_type, prompts == "images")
            rows.append({"prompts": prompts, "verdict": verdict})
            print(f"{model_type:26}{prompts:8}{verdict:11}{' '.join(detail.split())[:200]}")
    table = pd.DataFrame(rows)
    print(pd.crosstab(table["prompts"], table["verdict"]))
    sys.exit(bool((table["verdict"] == "WRONG").any()))
