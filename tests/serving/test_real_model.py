"""Granite, with vLLM's layer and the back end for its experts and transformers for the rest.

vLLM's engine runs on a CPU only in a build of its own, which has the attention kernels.
"""

import granite_layer
import pytest
import torch
from granite_layer import GRANITE
from tiny_models import plain_load
from transformers import AutoTokenizer

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm_layers import DEVICE, Weights, build, on_load, run


@pytest.mark.slow
def test_granite_answers_through_the_back_end():
    granite_layer.download()
    model, tokenizer = plain_load(GRANITE).to(DEVICE), AutoTokenizer.from_pretrained(GRANITE)
    modules, calls = [m for m in model.modules() if hasattr(m, "gate_up_proj")], []
    for module in modules:
        gate, up = module.gate_up_proj.detach().chunk(2, 1)
        weights = Weights({"w1": gate, "w3": up, "w2": module.down_proj.detach()}, {})
        layer = build(weights, quantization=on_load)
        del module.gate_up_proj, module.down_proj
        module.forward = lambda *batch, layer=layer: calls.append(1) or run(layer, *batch)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        tokens = model.generate(**inputs.to(DEVICE), max_new_tokens=10, do_sample=False)
    answer = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])
    print(answer)
    assert len(modules) == 24 and calls and "Paris" in answer
