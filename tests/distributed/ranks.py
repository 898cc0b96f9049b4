"""Real processes, over gloo on loopback, that are started once and run many tests."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import torch
from torch import distributed

import surestep
from tests.distributed import old_fsdp2

TIMEOUT = 300
PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]


def serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if sys.platform == "linux":
        # Gloo's threads spin on a lock. With few cores, they must not preempt its holder.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", surestep.FallbackWarning)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    old_fsdp2.enable_on_cpu()
    while True:
        try:
            function, arguments = connection.recv()
            torch.manual_seed(rank)
            faulthandler.dump_traceback_later(TIMEOUT - 10)  # Shows where a rank hangs.
            function(*arguments)
            faulthandler.cancel_dump_traceback_later()
            connection.send(None)
        except EOFError:
            return
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, size):
        self.size, self.workers = size, []

    def start(self):
        # Forking from a server that has done the imports saves seconds for each process.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, f"{self.folder.name}/store", theirs
            self.workers.append((context.Process(target=serve, args=arguments, daemon=True), ours))
            self.workers[-1][0].start()

    def run(self, function, *arguments):
        """Call `function` on every rank, and fail with the first error that any of them has."""
        if not self.workers:
            self.start()
        waiting = [connection for _, connection in self.workers]
        for connection in waiting:
            connection.send((function, arguments))
        try:
            while waiting:
                ready = wait(waiting, TIMEOUT)
                assert ready, "the ranks did not finish in time"
                error = ready[0].recv()
                assert error is None, error
                waiting.remove(ready[0])
        except BaseException:
            self.stop()  # The others may be stuck in a collective.
            raise

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
