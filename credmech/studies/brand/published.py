"""Values published in "Brand-as-Memory". All but Table 2 are of Qwen2.5-VL-7B in 4 bits."""

import pandas as pd

MODEL = "Qwen2.5-VL-7B"
N_LAYERS = 28

# Table 1, and what the paper derives from it.
PRIORS = {
    "The New York Times": 6.32,
    "Reuters": 5.80,
    "The Guardian": 4.42,
    "BBC": 3.91,
    "Daily Mail": 1.48,
    "Daily Mirror": 1.06,
    "The Sun": -0.66,
    "National Enquirer": -4.59,
}
RANGE = 10.91
TIER_GAP, TIER_GAP_P = 5.79, 1e-4
SPEARMAN, SPEARMAN_P = 0.88, 0.004
PEARSON, PEARSON_P = 0.89, 0.003

# Appendix D. The paper counts layers from 1, so its L19 is layer 18 here.
PROBE_LAYER, PROBE_R2 = 18, 0.79
CONTROL_ACCURACY = 0.64

# Table 4 and Appendix B.
SKINS = {"broadsheet": 0.76, "social": 0.38, "tabloid": 0.00}
IMAGE_MINUS_TEXT = {"social": -2.22, "all": -0.84}
FOLLOWS_LOOK = {"high": "6 of 6", "low": "2 of 12"}

# Appendix I.
LOGOS = {
    "The New York Times": 4.76,
    "Reuters": 6.00,
    "The Guardian": 4.63,
    "BBC": 5.92,
    "Daily Mail": -0.12,
    "Daily Mirror": 0.94,
    "The Sun": -0.67,
    "National Enquirer": -1.08,
}
LOGO_RANGE = 7.08

# Table 8 and Appendix G: (well-sourced, red-flag) by tier, and (brand, content).
CELLS = {
    "cred": {"high": (4.87, 1.58), "low": (-1.00, -4.21)},
    "cite": {"high": (2.17, -7.27), "low": (2.40, -6.99)},
}
BETAS = {"cred": (2.92, 1.62), "cite": (-0.13, 4.71)}
RATIO = (1.79, 1.41, 2.36)  # With its interval.
AXES = "0.76 against 0.75, with a difference of [-0.03, +0.05] and gaps of 10.4 and 3.6"

# Appendix F.
FVU, LARGEST_R = 0.025, 0.81

# Figure 17 and Appendices L and M.
CUT, KEPT, SLOPE_RATIO, PROMPT_CUT = 0.41, 0.75, 0.61, 0.89
HELD_OUT_GAP = 9.33

# Table 9: (range, rank agreement).
PROMPTS = {
    "credible": (10.92, 1.00),
    "reliable": (4.48, 0.88),
    "trust": (3.30, 0.48),
    "flipped": (3.47, 0.52),
    "factual": (4.58, 0.88),
}
LANGUAGES = {"en": (10.92, 1.00), "es": (10.99, 0.98), "zh": (7.15, 0.98)}
SCREENSHOTS = (9.25, 0.96)

_CUES = ["brand", "domain", "author", "format", "authority"]
_TABLE_2 = {
    "Qwen2.5-VL-3B": [3.44, 1.93, 0.05, 0.37, 0.16],
    "Qwen2.5-VL-7B": [1.79, 1.49, 0.06, 0.28, 0.10],
    "InternVL3-2B": [1.27, 0.24, 0.09, 1.12, 0.03],
    "InternVL3-8B": [1.64, 1.33, 0.28, 0.78, 0.07],
    "InternVL3-14B": [1.34, 3.13, 0.55, 0.21, 0.07],
    "LLaVA-OV-7B": [0.92, 0.64, 0.05, 0.94, 0.09],
    "SmolVLM-2B": [0.44, 0.06, 0.36, 0.24, 0.12],
}
_TABLE_6 = {17: 0.03, 18: 0.05, 19: 0.37, 20: 0.54, 21: 0.85, 24: 0.90, 28: 1.00}


def transfer() -> pd.DataFrame:
    """Table 6, Daily Mail into National Enquirer: `paper_layer`, `layer`, `depth`, `transfer`."""
    return pd.DataFrame(
        {"paper_layer": f"L{n}", "layer": n - 1, "depth": n / N_LAYERS, "transfer": value}
        for n, value in _TABLE_6.items()
    )


def table_2() -> pd.DataFrame:
    """CueTrust's SOI, with a row for each `model` and a column for each cue."""
    return pd.DataFrame.from_dict(_TABLE_2, "index", columns=_CUES).reset_index(names="model")
