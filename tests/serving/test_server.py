"""`vllm serve` on loopback, with trained Granite."""

import contextlib
import itertools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import granite_layer
import pytest
import torch

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
import moefp8
from moefp8.diagnostics import accuracy
from moefp8.hf.source import Source

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
BF16_PERPLEXITY = 11.34  # on the sample text
CLIENTS, PATIENCE = 32, 400
# The folder's fixture, more flags, what the log must say, and the most that perplexity may grow.
RUNS = {
    "fp8": ("bf16", "--quantization fp8_per_block", "FP8 at precision fp8", 1.03),
    "int4": ("int4", "", "INT4 at precision bf16", 1.10),
}
FLAGS = (
    f"--host 127.0.0.1 --moe-backend moefp8 --max-model-len 1024 --max-num-seqs {CLIENTS} "
    f"--gpu-memory-utilization 0.1 --kv-cache-memory-bytes {2**30} --no-enable-prefix-caching "
    "--no-enable-extensible-kv-cache -cc.mode 0 -cc.cudagraph_mode FULL_DECODE_ONLY "
    "--enable-sleep-mode"
)


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    """Granite's folder. If it has been converted, it is expanded."""
    source = Source(granite_layer.whole_model())
    folder = source.checkpoint().files[0].parent
    if "quantization_config" not in json.loads((folder / "config.json").read_text()):
        return folder
    model, folder = moefp8.from_pretrained(folder), tmp_path_factory.mktemp("bf16")
    model.dequantize(torch.bfloat16).save_pretrained(folder)
    source.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def int4(bf16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4") / "granite"
    moefp8.convert(str(bf16), folder, format="int4")
    return folder


class Server:
    def __init__(self, folder, port):
        self.texts, self.port = accuracy.windows(Source(str(folder)).tokenizer()), port

    def ask(self, path, body=None):
        data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        method = "GET" if path == "health" else "POST"
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{path}", data, kind, method=method
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=PATIENCE) as reply:
            return json.loads(reply.read() or "null")

    def complete(self, prompt, **options):
        return self.ask("v1/completions", {"prompt": prompt, "temperature": 0, **options})[
            "choices"
        ][0]

    def adds(self, terms):
        prompt = "11 + 12 = 23\n34 + 25 = 59\n{} + {} =".format(*terms)
        return self.complete(prompt, max_tokens=4)["text"].split()[:1] == [str(sum(terms))]

    def perplexity(self):
        losses = []
        for text in map(torch.Tensor.tolist, self.texts):
            each = self.complete(text, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
            losses += [
                -at[str(token)]["logprob"] for token, at in zip(text[1:], each[1:], strict=True)
            ]
        return math.exp(sum(losses) / len(losses))


def announce_plugin(site):
    """As an installation does, since the tests may run from the source alone."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (group, targets), info = *points.items(), site / "moefp8-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: moefp8\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nmoefp8 = {targets['moefp8']}\n")


@contextlib.contextmanager
def serve(folder, work, flags, expected):
    announce_plugin(work)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = os.pathsep.join(filter(None, (str(work), str(ROOT), os.environ.get("PYTHONPATH"))))
    settings = {"PYTHONPATH": paths, "VLLM_SERVER_DEV_MODE": "1", "VLLM_LOGGING_LEVEL": "INFO"}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder]
    command += f"--port {port} {FLAGS} {flags}".split()
    with (log := work / "log").open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | settings, stdout=output, stderr=output, start_new_session=True
        )
    try:
        server, deadline = Server(folder, port), time.monotonic() + PATIENCE
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "it did not start"
            with contextlib.suppress(OSError):
                server.ask("health")
                break
            time.sleep(1)
        assert f"moefp8 serves 24 of 24 expert layers: {expected}" in log.read_text()
        yield server
    finally:
        print(log.read_text()[-8000:])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own session: the engine and its workers
        process.wait()


@pytest.fixture(scope="module", params=RUNS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(name, request, tmp_path_factory):
    weights, flags, expected, _ = RUNS[name]
    work = tmp_path_factory.mktemp(f"server-{name}")
    with serve(request.getfixturevalue(weights), work, flags, expected) as started:
        yield started


def test_granite_answers_many_clients_and_keeps_its_perplexity(name, server):
    sums = list(itertools.product(range(12, 44, 4), range(21, 45, 3)))
    with ThreadPoolExecutor(CLIENTS) as pool:
        right = sum(pool.map(server.adds, sums))
    perplexity = server.perplexity()
    print(f"{name}: {right} of {len(sums)} sums, and a perplexity of {perplexity:.3f}")
    assert right >= 0.9 * len(sums)
    assert 0.98 <= perplexity / BF16_PERPLEXITY <= RUNS[name][-1]


def test_it_wakes_the_same(server):
    """This needs no trained weights."""

    def answer():  # from the graphs that were captured at start-up
        options = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}
        return server.complete("The capital of France is", **options)["logprobs"]

    before = answer()
    assert len(before["token_logprobs"]) == 8
    for level in (1, 2):
        server.ask(f"sleep?level={level}")
        server.ask("wake_up")
        if level == 2:  # which has dropped the weights
            server.ask("collective_rpc", {"method": "reload_weights"})
        assert answer() == before
