"""DeepSeek-V4's steps against its own code, across every boundary of its cache."""

import copy

import pytest
import torch
import torch.nn.functional as F
from decoding import as_on_a_gpu, cache_of, count_launches, errors, forced, prompts
from tiny_models import tiny_model
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

import moefp8
from moefp8.hf.generation import replica, rewrites
from moefp8.hf.generation.rewrites import trial
from moefp8.hf.generation.rewrites.deepseek_v4 import modules, ops, recognition

pytestmark = pytest.mark.filterwarnings("error:moefp8")

WINDOW, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
SETTINGS = {
    "num_hidden_layers": 3,
    "layer_types": [WINDOW, SPARSE, HEAVY],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "n_routed_experts": 4,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 64,
    "o_groups": 2,
    "index_n_heads": 32,  # with few, many scores are zero, and tie
    "index_head_dim": 32,
    "index_topk": 3,
    "sliding_window": 6,
    "compress_rates": {SPARSE: 4, HEAVY: 7},
    "rope_parameters": {"rope_type": "yarn", "factor": 16.0},
    "eos_token_id": None,
    "experts_implementation": "batched_mm",  # which a graph can hold
}
EXACT = 1e-4  # the experts stay in float32, so that no fault can pass for FP8's rounding


@torch.no_grad()
def plain_model(**changes):
    model = tiny_model("deepseek_v4", **copy.deepcopy(SETTINGS) | changes).float()
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
        elif tensor.dim() == 1 or name.endswith("position_bias"):
            tensor += torch.randn_like(tensor) / 3
    return model


def pair(device="cpu", **changes):
    plain = plain_model(**changes).to(device)
    return moefp8.optimize(copy.deepcopy(plain)), plain


def worst(models, lengths, steps, **options):
    inputs = prompts(lengths, models[0].device)
    return errors(*(forced(model, inputs, steps, **options) for model in models)).max()


def rewritten(model):
    """For each layer, whether its attention and its hyper-connections are ours."""
    layers = rewrites.rewritten(model).model.layers
    return [(type(x.self_attn) is modules.Attention, type(x) is modules.Layer) for x in layers]


@pytest.fixture
def launches(monkeypatch, request):
    on_gpu = request.node.get_closest_marker("gpu")
    return count_launches(monkeypatch) if on_gpu else as_on_a_gpu(monkeypatch)


@pytest.fixture
def untried():
    """The small model has had no trial before this test, and must have another after it."""
    recognition.proven.cache_clear()
    yield
    recognition.proven.cache_clear()


@pytest.mark.slow
def test_logits_are_the_plain_models_alone_and_behind_padding(device, launches):
    models = pair(device)
    # On a GPU, the cache grows at 512 tokens.
    longest = {"cpu": 21, "cuda": 500}[device]
    for lengths in ([1], [longest], [9, 2, 6], [longest, 12, 1]):
        assert worst(models, lengths, 24) < EXACT
    assert len({key.capacity for key in launches}) > 1
    assert rewritten(models[1]) == [(True, True)] * 3


def test_with_fp8_projections_and_experts_bf16_is_as_right_as_the_plain_models(device, launches):
    plain = moefp8.replace_experts(plain_model(index_topk=8).bfloat16())
    for name, module in list(plain.named_modules()):
        if name.endswith(("q_a_proj", "q_b_proj", "attn.kv_proj", "o_b_proj")):
            plain.set_submodule(name, moefp8.FP8Linear.from_float(module.weight).eval())
    expected = forced(copy.deepcopy(plain).float(), prompts([30, 17, 5]), 16)

    def error(model):
        got = forced(model, prompts([30, 17, 5], device), 16)
        got.logits = [step.cpu() for step in got.logits]
        return errors(got, expected).median()

    own = error(plain.to(device))
    assert error(moefp8.optimize(plain)) < 1.5 * own < 0.15
    assert launches and rewritten(plain) == [(True, True)] * 3


@pytest.mark.parametrize(("lengths", "steps"), [([1], 2), ([5, 2], 4), ([10, 7], 19), ([9, 4], 7)])
def test_a_returned_cache_continues_in_the_models_own_code(lengths, steps, launches):
    """One step more has begun by then, and may have ended a group."""
    (fast, plain), outputs = pair(), []
    for model in (fast, plain):
        inputs = prompts(lengths)
        first = forced(model, inputs, steps)
        tokens = torch.cat((first.sequences, prompts([3] * len(lengths))["input_ids"]), 1)
        mask = F.pad(inputs["attention_mask"], (0, steps + 3), value=1)
        inputs = {"input_ids": tokens, "attention_mask": mask}
        outputs.append(forced(model, inputs, 8, **cache_of(first)))
    assert launches and errors(*outputs).max() < EXACT
    (ours,), (theirs,) = (cache_of(output).values() for output in outputs)
    assert list(map(type, [ours, *ours.layers])) == list(map(type, [theirs, *theirs.layers]))


def test_a_step_is_taken_again_when_its_token_changes(launches):
    def rewrite(tokens, scores):
        tokens[:, -1] = 40 + tokens.shape[1]
        return torch.zeros(len(tokens), dtype=torch.bool)

    class Streamer:  # with one, a step starts before the criteria run
        put = end = staticmethod(lambda *tokens: None)

    assert worst(pair(), [9, 4], 14, stopping_criteria=[rewrite], streamer=Streamer()) < EXACT
    assert len(launches) > 20


def changed(operation, place, change):
    return lambda *args: operation(*args[:place], change(args[place]), *args[place + 1 :])


FAULTS = {
    "one Sinkhorn round": ("collapse", 5, lambda rounds: 1),
    "no position bias": ("compress", 6, torch.zeros_like),
    "entries not rotated": ("compress", 8, torch.zeros_like),
    "no sinks": ("attend", 3, lambda sinks: sinks - 50),
    "one key of the window hidden": ("attend", 5, lambda seen: F.pad(seen[:, :-1], (0, 1))),
    "an entry seen late": ("attend", 7, lambda horizon: None if horizon is None else horizon - 1),
    "one entry too many": ("choose", 7, lambda most: most + 1),
    "heads weighed alike": ("choose", 3, torch.ones_like),
}


@pytest.mark.filterwarnings("ignore:moefp8.*its cache is compressed")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows_in_the_logits_and_fails_the_trial(
    fault, launches, untried, monkeypatch
):
    name, place, change = FAULTS[fault]
    monkeypatch.setattr(ops, name, changed(getattr(ops, name), place, change))
    assert rewritten(plain_model()) == [(name == "collapse", name != "collapse")] * 3
    recognition.proven.cache_clear()
    monkeypatch.setattr(trial, "passing", lambda model, so_far, proposals, *rest: list(proposals))
    assert worst(pair(), [14, 11], 4) > 10 * EXACT


def test_a_model_whose_code_differs_only_past_a_boundary_runs_as_before(
    launches, untried, monkeypatch
):
    forward = modeling.DeepseekV4Indexer.forward

    def with_the_first_entry(*args, **kwargs):
        chosen = forward(*args, **kwargs)
        full = chosen.shape[2] == args[0].index_topk
        return torch.cat([chosen, chosen[..., -1:].clamp(max=0)], 2) if full else chosen

    monkeypatch.setattr(modeling.DeepseekV4Indexer, "forward", with_the_first_entry)
    with pytest.warns(RuntimeWarning, match="its cache is compressed by a layer that does not act"):
        assert worst(pair(), [20], 4) == 0
    assert not launches


def test_a_layer_with_other_hyper_connections_keeps_them_in_the_steps(launches):
    def transposed(self, streams):
        post, mix, x = modeling.DeepseekV4HyperConnection.forward(self, streams)
        return post, mix.mT, x

    models = pair()
    for model in models:
        link = model.model.layers[1].ffn_hc
        link.__class__ = type("Unusual", (type(link),), {"forward": transposed})
    assert worst(models, [9, 4], 6) < EXACT
    assert launches and rewritten(models[1]) == [(True, True), (True, False), (True, True)]


def test_the_first_answer_leaves_the_generator_alone(launches, untried):
    fast, before = pair()[0], torch.get_rng_state()
    forced(fast, prompts([4]), 2)
    assert launches and torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_each_kind_of_layer_is_compiled_once_for_any_length(launches, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(replica.forward, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: compiled)
    kinds = {name: SETTINGS[name] * 2 for name in ("layer_types", "mlp_layer_types")}
    models = pair(num_hidden_layers=6, index_topk=6, **kinds)
    for lengths, expected in (([13], 1), ([40], 1), ([4, 14, 9], 2), ([33] * 5, 2)):
        assert worst(models, lengths, 5) < EXACT
        assert len(graphs) == 7 * expected  # three layers, the cursors, two RoPEs and the last norm
