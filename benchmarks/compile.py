"""Compile the example UNet under FSDP2 with Inductor, in three ways.

    python -m benchmarks.compile

Each way gets a process and an empty cache of its own. Then they take steps in turn.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from types import FrameType

import torch
from torch import distributed

import surestep
from examples.unet import Stage, UNet, denoising_loss, shard
from surestep.cli import timing

RAISED = "recompile_limit=64"
WAYS = (RAISED, "model.compile()", "compile_blocks")
ROUNDS = 101


def serve(way: str, connection: Connection) -> None:
    from torch._dynamo.utils import counters

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    # Inductor's own start-up is no part of any way.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    counters.clear()

    torch.manual_seed(0)
    model, eager = UNet(16), set()
    if way == "compile_blocks":
        surestep.compile_blocks(model, dynamic=False)
    else:
        torch._dynamo.config.recompile_limit = 64 if way == RAISED else 8
        model.compile(dynamic=False)
    optimizer = surestep.Adam(shard(model).parameters())

    def step() -> None:
        denoising_loss(model, rows=4, size=16).backward()
        optimizer.step()
        optimizer.zero_grad()

    start = time.perf_counter()
    step()
    seconds, graphs = time.perf_counter() - start, counters["stats"]["unique_graphs"]

    # Only a stage that runs eagerly runs its original bytecode.
    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_code == Stage.forward.__code__.co_code:
            eager.add(frame.f_locals["self"])

    sys.setprofile(note)
    step()
    sys.setprofile(None)
    connection.send((graphs, len(eager), seconds))
    while connection.recv():
        connection.send(timing.seconds(step, torch.device("cpu")))


def main() -> None:
    context, connections, facts = multiprocessing.get_context("spawn"), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for index, way in enumerate(WAYS):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/{index}"
            connections[way], theirs = context.Pipe()
            context.Process(target=serve, args=(way, theirs)).start()
            theirs.close()
            facts[way] = connections[way].recv()
        times: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(ROUNDS):
            for way, connection in connections.items():
                time.sleep(0.02)  # The last process's threads spin for a moment.
                connection.send(True)
                times[way].append(connection.recv())
        for connection in connections.values():
            connection.send(False)

    print("| | Graphs | Eager blocks | Compile, s | Step, ms | Step over raised limit |")
    print("|---|---|---|---|---|---|")
    for way, (graphs, eager, seconds) in facts.items():
        step, ratio = statistics.median(times[way]) * 1e3, timing.ratio(times[way], times[RAISED])
        print(f"| `{way}` | {graphs} | {eager} | {seconds:.0f} | {step:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
