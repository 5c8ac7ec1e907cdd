"""`generate` with a static cache, compiled as one graph."""

import pytest
import torch
from tiny_models import saved_model, tiny_model
from torch._dynamo.utils import counters
from transformers import CompileConfig

import moefp8

STEPS = 6


def generate(model, **options):
    """The logits of each step. Forcing the tokens keeps a near tie from forking the texts."""
    prompt = torch.arange(3, 19, device=model.device).view(2, 8)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=STEPS,
        prefix_allowed_tokens_fn=lambda row, tokens: [20 + 30 * row + len(tokens)],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("routers", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.slow
def test_decoding_is_one_graph_with_the_eager_result(family, routers, tmp_path):
    if family == "deepseek_v3":  # with FP8Linear too
        moefp8.convert(saved_model(tmp_path / "bf16", family), tmp_path / "fp8", linears=True)
        model = moefp8.from_pretrained(tmp_path / "fp8")
    else:
        model = moefp8.replace_experts(tiny_model(family))
    if routers:
        moefp8.replace_routers(model)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    eager = generate(model, cache_implementation="static")
    compiled = generate(model, cache_implementation="static", compile_config=config)
    # transformers' sliding-window cache counts in Python, which takes a second, general graph.
    assert 1 <= len(graphs) <= 1 + (family == "gpt_oss")
    assert all("moefp8" in graph for graph in graphs)
    assert all(("moefp8.route." in graph) == routers for graph in graphs)
    assert torch.equal(compiled, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("routers", [False, True])
def test_decoding_replays_a_cuda_graph(routers, monkeypatch):
    # With every expert chosen, the compiler's rounding cannot change the routing.
    model = tiny_model("mixtral", "cuda", num_hidden_layers=1, num_experts_per_tok=4)
    moefp8.replace_experts(model)
    if routers:
        moefp8.replace_routers(model)
    eager = generate(model)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    config = CompileConfig(fullgraph=True, mode="reduce-overhead")
    compiled = generate(model, cache_implementation="static", compile_config=config)
    assert not counters["inductor"]["cudagraph_skips"]
    assert len(replays) >= STEPS - 3  # the prompt, a warm-up and the capture take a step each
    assert ((compiled - eager).norm(dim=-1) / eager.norm(dim=-1)).max() < 0.03
