"""Whole models whose experts are spread over processes or GPUs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import same_bits
from ranks import LOOPBACK, run_ranks
from tiny_models import expert_layers, logits, plain_load, saved_model, typical_error
from tiny_tokenizer import save_tokenizer

import moefp8

EXAMPLE = Path(__file__).parents[3] / "examples" / "expert_parallel.py"


def load_shares(folders):
    results = []
    for folder in folders:
        model = moefp8.from_pretrained(folder, expert_parallel=True)
        with pytest.raises(ValueError, match="only this rank's experts"):
            model.save_pretrained(folder / "saved")
        if folder.suffix != ".fp8":  # each rank takes its share of a trainer's tensors too
            for tensor in model.parameters():
                tensor.data.zero_()
            moefp8.update_weights(model, plain_load(folder).state_dict())
        results.append((model.state_dict(), logits(model)))
    return results


@pytest.mark.slow
def test_each_rank_loads_its_share_of_every_kind_of_file(tmp_path):
    families = ("mixtral", "deepseek_v3", "granitemoe", "gpt_oss")
    folders = [saved_model(tmp_path / family, family) for family in families]
    folders += [moefp8.convert(f, f.with_suffix(".fp8"), linears=True).destination for f in folders]
    by_rank = run_ranks(3, tmp_path, load_shares, folders)
    for folder, results in zip(folders, zip(*by_rank, strict=True), strict=True):
        whole = moefp8.from_pretrained(folder)
        states = [state for state, _ in results]
        assert len(states[0]) == len(whole.state_dict())
        for key, tensor in whole.state_dict().items():
            module, _, leaf = key.rpartition(".")
            if module in expert_layers(whole):
                shares = [state[f"{module}.local.{leaf}"] for state in states]
                assert [share.untyped_storage().nbytes() for share in shares] == [
                    count * tensor[0].nbytes for count in (1, 1, 2)
                ]
                assert same_bits(torch.cat(shares), tensor)
            else:
                assert all(same_bits(state[key], tensor) for state in states)
        assert all(typical_error(got, logits(whole)) < 0.03 for _, got in results), folder.name


def generate_unevenly(folder):
    """Rank 0 meets its end token at once, and the others run out of tokens at different times."""
    rank = dist.get_rank()
    model = moefp8.from_pretrained(folder, expert_parallel=True)
    prompt = torch.arange(5, 8 + 4 * rank).expand(1 + rank, -1)
    ends = list(range(96)) if rank == 0 else None
    options = {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(prompt, max_new_tokens=[9, 4, 12][rank], eos_token_id=ends, **options)
    return result.sequences, torch.stack(result.logits, 1)


@pytest.mark.slow
def test_ranks_that_finish_early_keep_serving_their_experts(tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral")
    results = run_ranks(3, tmp_path, generate_unevenly, folder)
    assert [tuple(tokens.shape) for tokens, _ in results] == [(1, 4), (2, 11), (3, 23)]
    whole = moefp8.from_pretrained(folder)
    for tokens, steps in results:
        with torch.no_grad():
            expected = whole(tokens[:, :-1]).logits[:, -steps.shape[1] :].float()
        assert typical_error(steps.flatten(0, 1), expected.flatten(0, 1)) < 0.05


def load_in_groups(folder):
    with pytest.raises(ValueError, match=r"at most as many ranks as .* has experts, 2, got 3"):
        moefp8.from_pretrained(folder, expert_parallel=True)
    alone, pair = dist.new_group([0]), dist.new_group([1, 2])
    model = moefp8.from_pretrained(folder, expert_parallel=pair if dist.get_rank() else alone)
    assert typical_error(logits(model), logits(moefp8.from_pretrained(folder))) < 0.03
    return model.model.layers[0].mlp.experts.share


@pytest.mark.slow
def test_more_ranks_than_experts_need_smaller_groups(tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", num_local_experts=2)
    assert run_ranks(3, tmp_path, load_in_groups, folder) == [range(2), range(1), range(1, 2)]


def test_expert_parallel_needs_a_process_group(tmp_path):
    folder = saved_model(tmp_path, "mixtral")
    with pytest.raises(RuntimeError, match="init_process_group"):
        moefp8.from_pretrained(folder, expert_parallel=True)
    with pytest.raises(TypeError, match="expert_parallel must be"):
        moefp8.from_pretrained(folder, expert_parallel=2)


@pytest.mark.slow
def test_the_example_runs_under_torchrun(tmp_path):
    folder = save_tokenizer(saved_model(tmp_path, "mixtral"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["w5 w6", "w7 w8 w9 w10", "--model", folder, "--max-new-tokens=5"]
    done = subprocess.run(
        [*torchrun, *rendezvous, EXAMPLE, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Rank 0 on cpu: experts 0 to 1, .*\n> w5 w6\nw\d+", done.stdout)
    assert re.search(r"Rank 1 on cpu: experts 2 to 3, .*\n> w7 w8 w9 w10\nw\d+", done.stdout)


@pytest.mark.gpu
def test_device_map_auto_over_two_gpus(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = saved_model(tmp_path, "mixtral", num_hidden_layers=8)
    on_one = moefp8.from_pretrained(folder, device_map="cuda:0")
    room = dict.fromkeys((0, 1), on_one.get_memory_footprint() * 3 // 4)
    on_two = moefp8.from_pretrained(folder, device_map="auto", max_memory=room)
    assert {layer.down_proj.device.index for layer in expert_layers(on_two).values()} == {0, 1}
    assert typical_error(logits(on_two).cpu(), logits(on_one).cpu()) < 0.01
