"""The benchmark's random weights. With a mean, every token would choose the same experts."""

import pytest
import torch

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from sections import serving
from vllm_files import KINDS, save
from vllm_layers import record_of
from vllm_models import configure, load_layer


@pytest.mark.parametrize("name", serving.CODE_SPREADS)
def test_every_format_has_the_same_spread_and_no_mean(name, tmp_path):
    save(KINDS["int4"], tmp_path, quantization_config=serving.quantization(name))
    record = record_of(load_layer(configure(tmp_path, load_format=serving.register_loader(name))))
    assert record.format.name == name
    for weight in (record.gate_up, record.down):
        spread, mean = torch.std_mean(weight.dequantize() / serving.SPREAD)
        assert abs(spread - 1) < 0.02 and abs(mean) < 0.01
