"""FP8Linear stands only for layers that the model calls."""

import pytest
import torch
from tiny_models import tiny_config

from moefp8.hf.experts import find_experts
from moefp8.hf.layout.linears import only_called
from moefp8.hf.source import skeleton


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "gpt_oss"])
def test_ordinary_layers_are_only_called(family):
    model = skeleton(tiny_config(family))
    linears = {name for name, m in model.named_modules() if type(m) is torch.nn.Linear}
    assert only_called(model, find_experts(model)) == linears


@pytest.mark.parametrize("tokens", [4, 1], ids=["prompt", "decoding"])
def test_a_weight_that_the_model_reads_is_found_however_it_is_spelt(tokens):
    model = skeleton(tiny_config("mixtral"))

    def peek(attention, args, options):
        if options["hidden_states"].shape[1] == tokens:
            for name, child in attention.named_children():
                if name.startswith("v"):
                    child.weight.float()

    model.model.layers[1].self_attn.register_forward_pre_hook(peek, with_kwargs=True)
    model.model.unused = torch.nn.Linear(4, 4, device="meta")
    leaves = {name.rpartition(".")[2] for name in only_called(model, find_experts(model))}
    assert leaves == {"q_proj", "k_proj", "o_proj", "lm_head"}
