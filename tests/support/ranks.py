"""Run a function in several processes that share a gloo group on loopback."""

import datetime
import multiprocessing
import os
import socket
import time
import traceback

import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))


def _run_rank(rank, ranks, folder, timeout, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group(
            "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=ranks,
            timeout=datetime.timedelta(seconds=timeout),
        )
        torch.save(function(*args), folder / f"{rank}.result")
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        raise SystemExit(1) from None
    dist.destroy_process_group()


def run_ranks(ranks, folder, function, *args, timeout=120, deadline=600):
    """Each rank's result, or None if it ended without one. An error or a hang in any fails."""
    # A server that has imported torch, but not started CUDA, forks each rank in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["moefp8", "pytest"])
    processes = [
        context.Process(target=_run_rank, args=(rank, ranks, folder, timeout, function, args))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    end = time.monotonic() + deadline
    for process in processes:
        process.join(max(0, end - time.monotonic()))
    hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
    for rank in hung:
        processes[rank].kill()
    errors = [f"rank {file.stem}: {file.read_text()}" for file in sorted(folder.glob("*.error"))]
    assert not errors, "\n".join(errors)
    assert not hung, f"ranks {hung} hung"
    files = [folder / f"{rank}.result" for rank in range(ranks)]
    return [torch.load(file, weights_only=False) if file.exists() else None for file in files]
