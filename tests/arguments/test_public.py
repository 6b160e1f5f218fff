"""Every public function gives an odd but ordinary argument its plain meaning, or refuses it."""

import dataclasses
import inspect
from collections import namedtuple
from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go
import pytest
import torch

import credmech as cm
from credmech import stats
from credmech.arguments import Indices
from tests.arguments.calls import CALLS, SITE, YES, A, B, Lab, X
from tests.arguments.kinds import Once

pytestmark = pytest.mark.filterwarnings("ignore:transfer is undefined")

OF_OTHER_KINDS = """
    model prompt prompts donors recipients clean corrupted reference data text texts image system
    spans prefill readout answer answers positive negative function statistic edits conditions
    direction directions like against to mean values acts a b x sae saes origin other results table
    site kind name key part pool method alternative combine format word words what title
    color_title groups labels mask of ask text_column image_column path folder out store activations
    only device processor parts processor_kwargs template_kwargs fwd_hooks bwd_hooks names_filter
    return_type padding_side attention_mask
    found numerator receivers when record judge keep passages tools generated role label options
    score rows subspace donor_model value
""".split()  # noqa: SIM905
"""Parameters that take no index, number, seed or flag, unless their annotation says so."""

NUMBERS = [int, float, bool, int | None, float | None, Indices]

NOT_TRIED = """
    Activations Cached Direction Edit Edit.for_prompts Edit.op_at Metric.for_prompt Model
    Choice.for_prompt Edit.watching
    Origin Region.holds Region.require_within Region.which_image Reply stats.Band
    stats.Interval stats.Interval.undefined stats.Significance stats.Significance.undefined
    stats.tabulate Circuit.of Parts load
""".split()  # noqa: SIM905
"""Their numbers come from credmech itself, but for the last two, which need a model loaded."""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("arguments"))


def content(result):
    """A result as plain data that compares exactly, and tells 2 from 2.0 and from tensor(2)."""
    if isinstance(result, go.Figure):
        return result.to_json()
    if isinstance(result, pd.DataFrame):
        return content(result.to_dict("list"))
    if isinstance(result, Mapping):
        return [(key, content(value)) for key, value in result.items()]
    if isinstance(result, list | tuple):
        return [content(item) for item in result]
    if dataclasses.is_dataclass(result):
        # A caption says "all" as it was asked for.
        names = [field.name for field in dataclasses.fields(result) if field.name != "selection"]
        return [content(getattr(result, name)) for name in names]
    if hasattr(result, "tolist"):
        return "array", repr(result.tolist())
    if hasattr(result, "tobytes"):
        return result.tobytes()
    return None if callable(result) else repr(result)


@pytest.mark.parametrize(("name", "function", "kinds"), CALLS, ids=[name for name, *_ in CALLS])
def test_an_odd_argument_has_its_plain_meaning_or_is_refused(lab, name, function, kinds):
    def run(**odd):
        args = {parameter: kind.plain for parameter, kind in kinds.items()} | odd
        fresh = {k: (item for item in v) if isinstance(v, Once) else v for k, v in args.items()}
        return content(function(lab, **fresh))

    expected = run()
    # All arguments are odd at once, so that a few calls cover them.
    for turn in range(max(len(kind.same) for kind in kinds.values())):
        odd = {parameter: kind.same[turn % len(kind.same)] for parameter, kind in kinds.items()}
        assert run(**odd) == expected, odd
    for parameter, kind in kinds.items():
        for value in kind.wrong:
            with pytest.raises(cm.CredmechError):
                run(**{parameter: value})
                pytest.fail(f"{name} took {parameter}={value!r}")
        for value, meaning in kind.promised:
            assert run(**{parameter: value}) == run(**{parameter: meaning}), parameter
        for value, meaning in kind.either:
            try:
                result = run(**{parameter: value})
            except cm.CredmechError:
                continue
            plain = expected if meaning is kind.plain else run(**{parameter: meaning})
            assert result == plain, f"{parameter}={value!r}"


def public_callables():
    """Functions, classes and their methods. Users call a result's methods, and never its class."""
    named = {name: getattr(cm, name) for name in cm.__all__}
    named |= {f"stats.{name}": getattr(stats, name) for name in stats.__all__}
    named |= {result.__name__: result for result in cm.Result.__subclasses__()}
    for name, value in named.items():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value) and value.__module__.startswith("credmech"):
            if not issubclass(value, cm.Result | Exception):
                yield name, value
            for method, member in inspect.getmembers(value, inspect.isroutine):
                is_ours = (getattr(member, "__module__", None) or "").startswith("credmech")
                if is_ours and not method.startswith("_"):
                    yield f"{name}.{method}", member


def test_every_public_parameter_is_tried():
    tried = {(name, parameter) for name, _, kinds in CALLS for parameter in kinds}
    missing = []
    for name, function in public_callables():
        for parameter in inspect.signature(function).parameters.values():
            is_number = parameter.annotation in NUMBERS
            is_other = parameter.name in [*OF_OTHER_KINDS, "self"] and not is_number
            if is_other or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if name not in NOT_TRIED and (name, parameter.name) not in tried:
                missing.append(f"{name}({parameter.name})")
    assert missing == [], "Add these to calls.py, or to OF_OTHER_KINDS."


WITH_A_READOUT = {
    "score": lambda lab, *args: cm.score(lab.lm, *args),
    "measure": lambda lab, *args: cm.measure(lab.lm, *args),
    "sweep": lambda lab, *args: cm.sweep(lab.lm, *args, {0: []}),
    "require_mass": lambda lab, *args: cm.require_mass(lab.lm, *args, 0),
    "cache": lambda lab, prompts, readout: cm.cache(lab.lm, prompts, readout=readout),
    "iter_cache": lambda lab, prompts, readout: cm.iter_cache(lab.lm, prompts, readout=readout),
    "patch": lambda lab, *args: cm.patch(lab.lm, [A, B], *args),
    "patch from": lambda lab, p, r: cm.patch(lab.lm, p, pd.Series([A, B], [7, 8]), r),
    "patch_both": lambda lab, *args: cm.patch_both(lab.lm, [A, B], *args),
    "patch_image": lambda lab, *args: cm.patch_image(lab.vlm, [A, B], *args),
    "patch_paths": lambda lab, *args: cm.patch_paths(lab.lm, [A, B], *args),
    "knock_out": lambda lab, *args: cm.knock_out(lab.lm, *args),
    "logit_lens": lambda lab, *args: cm.logit_lens(lab.lm, *args),
    "direct_effects": lambda lab, *args: cm.direct_effects(lab.lm, *args),
    "find_circuit": lambda lab, p, r: cm.find_circuit(lab.lm, p, [A, B], r),
    "Circuit.score": lambda lab, p, r: lab.circuit.score(lab.lm, p, [A, B], r),
    "sweep_attention": lambda lab, *args: cm.sweep_attention(lab.lm, *args, keys=0),
    "sweep_passages": lambda lab, *args: cm.sweep_passages(lab.lm, *args, [0]),
    "sweep_steering": lambda lab, *args: cm.sweep_steering(lab.lm, *args, lab.d, [1]),
    "sweep_ablation": lambda lab, *args: cm.sweep_ablation(lab.lm, *args, lab.d),
    "feature_effects": lambda lab, *args: cm.feature_effects(lab.lm, lab.sae, *args),
    "evaluate_splice": lambda lab, p, r: cm.evaluate_splice(
        lab.lm, lab.sae, p, lab.store, readout=r
    ),
}


@pytest.mark.parametrize("name", WITH_A_READOUT)
def test_answers_in_another_order_than_their_prompts_are_refused(lab, name):
    frame = pd.DataFrame({"prompt": [A, B], "answer": [" Yes", " No"]})
    for prompts in (frame[::-1], frame["prompt"][::-1]):
        with pytest.raises(cm.CredmechError, match="another order"):
            WITH_A_READOUT[name](lab, prompts, cm.LogitDiff(frame["answer"], " the"))


def test_answers_go_with_the_recipients_where_the_donors_are_shuffled(lab):
    frame = pd.DataFrame({"prompt": [A, B], "answer": [" Yes", " No"]})
    result = cm.patch(lab.lm, frame[::-1], frame, cm.LogProb(frame["answer"]), layers=0)
    expected = cm.score(lab.lm, [A, B], cm.LogProb([" Yes", " No"]))
    torch.testing.assert_close(result.recipient, expected)


def test_donors_in_another_order_than_their_recipients_are_refused(lab):
    frame = pd.DataFrame({"prompt": [A, B], "donor": [B, B]})
    for paired in (cm.patch, cm.patch_paths):
        with pytest.raises(cm.CredmechError, match="another order"):
            paired(lab.lm, frame["donor"][::-1], frame, YES)


def test_a_column_of_heads_is_refused_for_its_shape():
    with pytest.raises(cm.CredmechError, match="flatten"):
        cm.zero("z", layers=0, heads=torch.tensor([0, 1, 1]).nonzero())


def test_a_group_may_be_a_named_tuple_with_a_field_called_item():
    numbers = [n // 2 for n in range(len(X))]
    for fields in (["item", "cue"], ["item", "shape"]):
        groups = [namedtuple("Group", fields)(n, "round") for n in numbers]
        assert stats.t_interval(X, groups=groups) == stats.t_interval(X, groups=numbers)


def test_series_in_two_orders_are_not_paired():
    x = pd.Series(X)
    for paired in (
        stats.t_interval,
        stats.paired_test,
        stats.spearman,
        stats.bootstrap,
        stats.ratio,
    ):
        with pytest.raises(cm.CredmechError, match="another order"):
            paired(x, x.sort_values())
    with pytest.raises(cm.CredmechError, match="another order"):
        cm.ridge_probe({SITE: X[:, None]}, x, groups=x.rank().sort_values())


@pytest.mark.parametrize("readout", [cm.KL(), torch.sum, cm.Metric(torch.add, [0])])
def test_a_readout_without_answers_has_no_mass_to_require(lab, readout):
    assert cm.require_mass(lab.lm, A, YES, 0) > 0
    with pytest.raises(cm.CredmechError, match="readout with answers"):
        cm.require_mass(lab.lm, A, readout, 0)
