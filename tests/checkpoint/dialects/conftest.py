import shutil

import pytest
import torch
from tiny_models import saved_model

# The first layer is dense, and the experts have a shared one beside them.
SIZES = {"hidden_size": 128, "moe_intermediate_size": 256, "n_routed_experts": 4}


@pytest.fixture(scope="session")
def _deepseek(tmp_path_factory):
    torch.manual_seed(0)
    return saved_model(tmp_path_factory.mktemp("bf16"), "deepseek_v3", **SIZES)


@pytest.fixture
def folder(_deepseek, tmp_path):
    return shutil.copytree(_deepseek, tmp_path / "model")
