"""Run as a script, so that two threads race to import the backend and to compile its kernels."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support import SETUPS, assert_identical, set_gradients, snapshot

SHAPES = [(300, 301), (33,)]
STEPS = 10


def build(setup):
    optimizer = setup.build(setup.params(shapes=SHAPES))
    set_gradients(optimizer, 0)
    return optimizer


def run(optimizer, wait=lambda: None):
    for step in range(STEPS):
        set_gradients(optimizer, step)
        wait()
        optimizer.step()
        if step == STEPS // 2:
            optimizer.load_state_dict(optimizer.state_dict())
    return snapshot(optimizer)


def run_together(setups):
    barrier = threading.Barrier(len(setups))

    def run_or_release(optimizer):
        try:
            return run(optimizer, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    # Built here, since torch 2.3 can deadlock if two threads make the first call of Tensor.to.
    optimizers = list(map(build, setups))
    with ThreadPoolExecutor(len(setups)) as pool:
        return list(pool.map(run_or_release, optimizers))


def main():
    torch.set_num_threads(3)
    sys.setswitchinterval(1e-4)
    assert "llvmlite" not in sys.modules
    # The first pair needs one kernel, and each other set needs several.
    pairs = [SETUPS[:1] * 2, SETUPS[1:3], SETUPS[3:]]
    results = [(pair, run_together(pair)) for pair in pairs]
    torch.set_num_threads(1)
    for pair, snapshots in results:
        assert_identical(snapshots, [run(build(setup)) for setup in pair])
        print(*pair)


if __name__ == "__main__":
    main()
