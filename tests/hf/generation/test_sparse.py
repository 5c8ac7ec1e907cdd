"""Sparse attention in the steps: the model's own indexer, on a fixed cache."""

import pytest
import torch
from decoding import as_on_a_gpu, assert_same_logits, cache_of, errors, forced, pair, prompts
from torch.utils._pytree import tree_leaves

from moefp8.hf.generation import replica
from moefp8.hf.generation.attention import decoding
from moefp8.hf.generation.cache.indexed import IndexedLayer

pytestmark = pytest.mark.filterwarnings("error:moefp8")
FAMILIES = ["deepseek_v32", "glm_moe_dsa"]


@pytest.fixture
def launches(monkeypatch):
    return as_on_a_gpu(monkeypatch)


def across_the_limit(models):
    """Caches of 16, 32 and 48 tokens, with the limit of 20 inside the second."""
    return [forced(model, prompts([13, 2]), 24) for model in models]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_plain_models_across_the_limit(family, launches):
    assert_same_logits(*across_the_limit(pair(family, index_topk=20)))
    assert {key.capacity for key in launches} == {16, 32, 48}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_indexers_keys_come_back(family, launches):
    def held(output):
        (cache,) = cache_of(output).values()
        names = ("indexer_keys", "compressed_states")
        return tree_leaves([getattr(layer, n, {}) for layer in cache.layers for n in names])

    got, expected = (held(forced(model, prompts([10, 10]), 9)) for model in pair(family))
    assert launches and expected
    torch.testing.assert_close(got, expected, rtol=0, atol=0.02)


def all_keys(span, stored, indices):
    return span, stored


def no_new_key(self, keys):
    return self.index_keys


@pytest.mark.parametrize(
    "fault", [(decoding, "_chosen", all_keys), (IndexedLayer, "update_indexer", no_new_key)]
)
def test_a_planted_fault_shows_in_the_logits(fault, launches, monkeypatch):
    monkeypatch.setattr(*fault)
    assert errors(*across_the_limit(pair("deepseek_v32", index_topk=20))).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_are_compiled_once_on_each_side_of_the_limit(family, launches, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(replica.forward, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: compiled)
    models = pair(family, index_topk=20)
    assert_same_logits(*across_the_limit(models))
    assert (
        sum("wide_product" in graph for graph in graphs) == 4
    )  # a dense layer, and one of experts
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_logits(*(forced(model, prompts([50, 30, 7]), 3) for model in models))
