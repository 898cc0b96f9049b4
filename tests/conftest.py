import os
import sys

import pytest
import torch

from tests import support
from tests.distributed.ranks import Ranks

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if torch.__version__ < "2.6":
    # Beside such a torch, transformers imports but has no models. So it counts as absent.
    sys.modules["transformers"] = None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=support.TARGETS, ids=str)
def target(request):
    """Each backend, on the device where it runs."""
    return request.param


@pytest.fixture(params=support.FAST_TARGETS, ids=str)
def fast_target(request):
    """The same, less Triton's interpreter, for tests of many steps or many elements."""
    return request.param


@pytest.fixture(params=support.SETUPS, ids=str)
def setup(request):
    """Each optimizer and state format."""
    return request.param


@pytest.fixture(scope="session")
def ranks():
    """Run a function on some number of ranks. Tests share the processes for each number."""
    if torch.__version__ < "2.6":
        pytest.skip("sharding needs torch 2.6")
    pools = {size: Ranks(size) for size in (1, 2, 3, 4)}
    yield lambda size, *call: pools[size].run(*call)
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
