"""Circuits' scores and gradients equal those of a twin that is written out as a graph."""

import random
from dataclasses import replace
from functools import partial

import networkx
import pandas as pd
import peft
import pytest
import torch

import credmech as cm
from credmech.circuits.selection import best_connected
from credmech.model.sites.graph import Graph
from tests.circuits.support import TWINS, YES, margin, pairs, twin_of
from tests.circuits.twin import log_prob
from tests.results.make import results
from tests.support import close, counting, fresh, prompt, shared, taking

pytestmark = pytest.mark.slow


def require_twin(model, twin, edges, clean, corrupted, answers=("Yes", "No"), **options):
    result = cm.Circuit.of(model, edges).score(
        model, clean, corrupted, cm.LogitDiff(*answers), **options
    )
    weights = dict.fromkeys(edges, 1)
    both = zip(clean, corrupted, strict=True)
    close(result, [margin(twin, a, partial(twin.circuit, a, b, weights), answers) for a, b in both])


def half_of(twin):
    return random.Random(0).sample(twin.edges(), len(twin.edges()) // 2)


def many_pairs(model, count=12):
    frames = [f"Is {n * 37} the answer {{}}? Say it." for n in range(count)]
    return ([prompt(model, frame.format(sign)) for frame in frames] for sign in "1?")


def is_connected(edges):
    arcs = [(source, target.partition("<")[0]) for source, target in edges]
    graph = networkx.DiGraph(arcs)
    return all(
        networkx.has_path(graph, "input", a) and networkx.has_path(graph, b, "logits")
        for a, b in arcs
    )


@pytest.mark.parametrize("name", TWINS)
def test_half_of_the_edges(name):
    model, twin = shared(name), twin_of(name)
    assert len(cm.Circuit.of(model, twin.edges()).all_edges) == len(twin.edges())
    require_twin(model, twin, half_of(twin), *pairs(model))
    require_twin(
        model, twin, half_of(twin), *pairs(model, same_image=True), ("Paris is it", "Parma")
    )
    require_twin(model, twin, half_of(twin), *pairs(model), reuse=False)


@pytest.mark.parametrize("name", [*TWINS, "smolvlm", "gpt_oss", "granite", "phi3", "opt"])
def test_all_edges_are_the_model_and_none_the_corrupted_run(name):
    model, (clean, corrupted) = shared(name), pairs(shared(name))
    for edges, prompts in [(10**9, clean), (0, corrupted)]:
        circuit = cm.find_circuit(model, clean, corrupted, YES, edges, steps=1)
        assert len(circuit.edges) == min(edges, len(circuit.all_edges))
        close(circuit.score(model, clean, corrupted, YES), cm.score(model, prompts, YES))


@pytest.mark.parametrize("name", TWINS)
def test_an_edges_score_is_its_mean_gradient_on_the_way(name):
    model, twin, steps = shared(name), twin_of(name), 3
    clean, corrupted = pairs(model, same_image=True)
    with taking(model, "prefix", "batch"):
        result = cm.find_circuit(
            model, clean, corrupted, YES, 10, steps=steps, rounds=0, held_out=0
        ).all_edges
    edges, total = list(zip(result["source"], result["target"], strict=True)), 0
    gaps = cm.score(model, clean, YES) - cm.score(model, corrupted, YES)
    for pair, offset in enumerate([0.5, 5**0.5 / 2 - 1]):
        yes, no = (twin.plain.answer(clean[pair], word) for word in ("Yes", "No"))
        for step in range(steps):
            u = (step + offset) / steps
            weights = torch.full([len(edges)], 1 - u**2, requires_grad=True)
            logits = twin.circuit(
                clean[pair], corrupted[pair], dict(zip(edges, weights, strict=True))
            )
            score = log_prob(logits, yes) - log_prob(logits, no)
            total += gaps[pair].sign() * 2 * u * torch.autograd.grad(score, weights)[0]
    close(torch.tensor(result["score"]) * gaps.abs().mean(), total / (2 * steps))
    assert result["estimate"].all() and result["score"].abs().max() > 0.01


@pytest.mark.parametrize(
    "readout", [cm.KL(), cm.LogitDiff("Paris is it", "Parma is not")], ids=repr
)
def test_all_scores_sum_to_one(readout):
    model, (clean, corrupted) = shared("llama"), pairs(shared("llama"))
    result = cm.find_circuit(model, clean[0], corrupted[0], readout, 0, steps=30)
    ends = cm.patch(model, corrupted[0], clean[0], readout, layers=0)
    assert result.all_edges["score"].sum() == pytest.approx(1, rel=0.01)
    close(result.score(model, clean[0], corrupted[0], readout), ends.donor)


def test_a_planted_circuit_is_found_and_random_ones_keep_nothing():
    """One head attends evenly to all tokens, and all else writes next to nothing."""
    model = fresh("llama")
    with torch.no_grad():
        for layer, block in enumerate(model.anatomy.blocks):
            block.mlp.down_proj.weight.mul_(1e-4)
            block.self_attn.o_proj.weight[:, : 48 if layer == 2 else 64] *= 1e-4
            block.self_attn.q_proj.weight.mul_(1e-4)
    circuit = cm.find_circuit(model, *many_pairs(model), YES, edges=2)
    expected = {("input", "a2.h3<v>"), ("a2.h3", "logits")}
    assert set(zip(circuit.edges["source"], circuit.edges["target"], strict=True)) == expected
    at_two = circuit.curve().query("edges == 2").set_index("circuit")["faithfulness"]
    assert list(at_two[["found", "random"]]) == pytest.approx([1, 0], abs=0.01)


def test_swaps_lower_the_error_or_are_not_made():
    model, (clean, corrupted) = shared("llama"), many_pairs(shared("llama"))
    whole = cm.score(model, clean, YES)

    def error(edges, rounds):
        circuit = cm.find_circuit(
            model, clean, corrupted, YES, edges, steps=1, rounds=rounds, held_out=0
        )
        assert is_connected(circuit.edges[["source", "target"]].values)
        return float((circuit.score(model, clean, corrupted, YES) - whole).abs().mean())

    gains = [error(edges, 0) - error(edges, 1) for edges in (8, 25, 50)]
    assert min(gains) >= 0 and max(gains) > 0.01


def test_the_curve_is_on_pairs_that_the_search_never_saw():
    model, (clean, corrupted) = shared("llama"), many_pairs(shared("llama"), 8)
    find = partial(cm.find_circuit, model, readout=YES, edges=12, steps=2, rounds=1)
    circuit = find(clean, corrupted)
    held, searched = circuit.held_out, sorted({*range(8)} - {*circuit.held_out})
    assert len(held) == 2
    whole, none = cm.score(model, clean, YES), cm.score(model, corrupted, YES)
    scores = circuit.score(model, clean, corrupted, YES)
    close(circuit.clean, whole[held])
    close(circuit.corrupted, none[held])
    close(circuit.found[circuit.sizes.index(12)], scores[held])
    wider = circuit.at_size(48)
    error = (wider.score(model, clean, corrupted, YES) - whole)[held].abs().mean()
    assert len(wider.edges) == 48
    assert circuit.curve().query("edges == 48")["error"].iloc[0] == pytest.approx(
        float(error), abs=1e-4
    )

    alone = find(*([side[n] for n in searched] for side in (clean, corrupted)), held_out=0)
    assert alone.kept.equal(circuit.kept)
    close(alone.estimates, circuit.estimates, 1e-5)
    with pytest.raises(cm.CredmechError, match="no pair was held out"):
        alone.curve()


def test_faithfulness_is_a_ratio_of_means_unless_the_gaps_go_both_ways():
    circuit = results()["circuit"]
    ends = {"clean": torch.tensor([3.0, 5, 10]), "found": torch.tensor([[0.0] * 3, [2, 3, 4]])}
    one_way = replace(circuit, corrupted=torch.ones(3), **ends)
    assert one_way.faithfulness.estimate == pytest.approx((3 - 1) / (6 - 1))
    mixed = replace(one_way, corrupted=torch.tensor([9.0, 1, 1]))
    assert str(mixed.faithfulness) == "undefined: the held-out pairs' gaps go both ways"


def test_pairs_that_go_both_ways_do_not_cancel():
    model, (a, b) = shared("gpt2"), pairs(shared("gpt2"))
    result = cm.find_circuit(model, [a[0], b[0]], [b[0], a[0]], YES, 0, steps=10)
    assert result.all_edges["score"].sum() == pytest.approx(1, rel=0.05)


def test_groups_and_repeated_prompts_are_held_out_whole():
    model, (clean, corrupted) = shared("gpt2"), many_pairs(shared("gpt2"), 4)
    find = partial(cm.find_circuit, readout=YES, edges=2, steps=1, rounds=0)
    first, second = find(model, clean * 2, corrupted * 2).held_out
    assert second == first + 4
    both_ways = cm.LogitDiff(["Yes"] * 4 + ["No"] * 4, ["No"] * 4 + ["Yes"] * 4)
    first, second = find(model, clean + corrupted, corrupted + clean, readout=both_ways).held_out
    assert second == first + 4
    frame = pd.DataFrame({"prompt": clean, "topic": list("abba")})
    assert find(model, frame, corrupted, groups="topic", held_out=0.5).held_out in ([0, 3], [1, 2])


@pytest.mark.parametrize("parallel", [False, True])
def test_a_choice_is_connected_and_fills_its_budget(parallel):
    graph = Graph((3, 2, 3), (parallel,) * 3)
    for seed, budget in enumerate([0, 1, 2, 3, 5, 8, 13, 40, 100, 10**6]):
        priority = torch.rand(graph.edges.shape, generator=torch.Generator().manual_seed(seed))
        kept = best_connected(graph, priority, budget)
        assert (
            min(budget, graph.edges.sum()) - kept.sum() in (0, 1)
            and not (kept & ~graph.edges).any()
        )
        assert is_connected([(graph.sources[s], graph.targets[t]) for t, s in kept.nonzero()])


def test_gpt2_has_the_published_number_of_edges():
    assert Graph((12,) * 12, (False,) * 12).edges.sum() == 32_491


def test_each_image_is_encoded_once():
    model, (clean, corrupted) = shared("smolvlm"), pairs(shared("smolvlm"))
    with counting(model.anatomy.vision_blocks[0].mlp.fc1) as calls:
        cm.find_circuit(model, clean, corrupted, YES, 5, steps=2, held_out=0.5)
    assert len(calls) == 4


def test_what_a_backward_pass_keeps_grows_with_nodes_and_not_with_edges():
    def kept_numbers(layers):
        hf = type(shared("llama").hf)(
            type(shared("llama").hf.config)(**config | {"num_hidden_layers": layers})
        )
        model, storages = cm.wrap(hf, shared("llama").tokenizer), {}
        clean, corrupted = (side[1] for side in pairs(model))
        cm.Circuit.of(model, [])

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            cm.find_circuit(model, clean, corrupted, YES, 0, steps=1)
        return sum(storage.nbytes() for storage in storages.values())

    config = shared("llama").hf.config.to_dict()
    assert kept_numbers(16) < 4.3 * kept_numbers(4)


def test_an_adapter_equals_its_merged_weights():
    model, (clean, corrupted) = fresh("llama"), pairs(shared("llama"))
    torch.manual_seed(0)
    tuned = peft.get_peft_model(
        model.hf, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    find = partial(
        cm.find_circuit,
        clean=clean,
        corrupted=corrupted,
        readout=YES,
        edges=60,
        held_out=0,
        steps=1,
        rounds=0,
    )
    wrapped = cm.wrap(tuned, model.tokenizer)
    circuit = find(wrapped)
    scores = circuit.score(wrapped, clean, corrupted, YES)
    merged = cm.wrap(tuned.merge_and_unload().eval(), model.tokenizer)
    close(circuit.estimates, find(merged).estimates)
    close(scores, cm.Circuit.of(merged, circuit.edges).score(merged, clean, corrupted, YES))


def test_an_adapter_on_the_norms_can_be_switched_off_between_calls():
    model, (clean, corrupted), twin = fresh("llama"), pairs(shared("llama")), twin_of("llama")
    norms = ["input_layernorm", "post_attention_layernorm"]
    tuned = peft.get_peft_model(
        model.hf, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=norms)
    )
    for name, weight in tuned.named_parameters():
        weight.data *= 2 if "modules_to_save" in name else 1
    wrapped = cm.wrap(tuned, model.tokenizer)
    whole = cm.Circuit.of(wrapped, twin.edges())
    close(whole.score(wrapped, clean, corrupted, YES), cm.score(wrapped, clean, YES))
    with tuned.disable_adapter():
        require_twin(wrapped, twin, half_of(twin), clean, corrupted)


def test_attention_that_is_zeroed_for_a_while_leaves_the_graph_as_it_is():
    model, twin = fresh("llama"), twin_of("llama")
    model.sites("attn_out")
    weight = model.anatomy.blocks[1].self_attn.o_proj.weight
    before, weight.data = weight.data, torch.zeros_like(weight)
    assert len(cm.Circuit.of(model, []).all_edges) == len(twin.edges())
    weight.data = before
    require_twin(model, twin, half_of(twin), *pairs(model))


def test_scores_hardly_depend_on_the_order_of_the_pairs():
    model, sides = shared("llama"), pairs(shared("llama"))
    first, second = (
        cm.find_circuit(
            model, *([s[n] for n in order] for s in sides), YES, 0, steps=1, held_out=0
        ).estimates
        for order in ([0] * 13 + [1] * 13, [1] * 13 + [0] * 13)
    )
    assert (first - second).norm() < 0.1 * first.norm()


def test_a_saved_circuit_scores_alike_and_only_on_its_own_weights(tmp_path):
    model, (clean, corrupted) = shared("gpt2"), pairs(shared("gpt2"))
    circuit = cm.find_circuit(model, clean, corrupted, YES, 20, steps=1, held_out=0.5)
    circuit.save(tmp_path / "circuit")
    loaded = cm.load_result(tmp_path / "circuit")
    assert loaded == circuit and loaded.plot_curve() == circuit.plot_curve()
    require_twin(
        model,
        twin_of("gpt2"),
        [*map(tuple, loaded.edges[["source", "target"]].values)],
        clean,
        corrupted,
    )
    close(
        loaded.score(model, clean, corrupted, YES),
        circuit.score(model, clean, corrupted, YES),
        1e-6,
    )
    assert cm.Circuit.of(model, loaded.edges).edges.equals(circuit.edges)
    drawn = {note.text for note in loaded.plot().layout.annotations}
    assert drawn == {*circuit.edges["source"], "logits"}
    with pytest.raises(cm.CredmechError, match="has other weights"):
        loaded.score(shared("llama"), *pairs(shared("llama")), YES)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("olmo2", {}, "normalises their sum"),
        ("gemma4", {}, "scales the stream"),
        ("qwen3_5", {}, "inputs of their own"),
        ("qwen3_vl", {}, "further image features"),
        ("gpt2", {"edges": 0.1}, "edges must be a whole number"),
        ("gpt2", {"steps": 0}, "steps must be a whole number from 1"),
        ("gpt2", {"held_out": 25}, "held_out must be"),
    ],
)
def test_what_has_no_exact_graph_is_refused(name, options, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.find_circuit(shared(name), *pairs(shared(name)), YES, **options)


def test_pairs_with_no_gap_and_edges_that_do_not_exist_are_refused():
    model, (a, b) = shared("gpt_neox"), pairs(shared("gpt_neox"))
    for readout in (YES, cm.KL()):
        with pytest.raises(cm.CredmechError, match="score the same"):
            cm.find_circuit(model, a * 2, a * 2, readout)
    with pytest.raises(cm.CredmechError, match="1 corrupted prompts for 2 clean ones"):
        cm.find_circuit(model, a, b[:1], YES)
    for edge, why in {
        ("a1.h0", "m1"): "does not come before",
        ("input", "a1.h0"): "its <q>",
        ("a1.h4", "logits"): "4 layers of 4 heads",
        "m0->m1": "or pairs such as",
    }.items():
        with pytest.raises(cm.CredmechError, match=why):
            cm.Circuit.of(model, [edge])
