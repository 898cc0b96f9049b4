import os
import re
import sys
from collections import Counter

import pytest
import torch

from tests import support
from tests.distributed.ranks import Ranks

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if torch.__version__ < "2.6":
    # Beside such a torch, transformers imports but has no models. So it counts as absent.
    sys.modules["transformers"] = None

# Slow cases that quicker ones nearly cover. `make test-all` runs them.
EXHAUSTIVE_ONLY = re.compile(
    r"fill_the_registers_of_each_cpu.*[xy]mm"
    r"|through_several_windows.*triton-cpu"
    r"|test_(checkpoint|tensor_hyperparameters)\.py(?=.*triton-cpu)(?=.*(micro|adamw[48]))"
    r"|(strides_change_no_bit|scaled_gradient)(?=.*triton-cpu)(?=.*adamw[48])"
    # tests/rules and test_agreement.py try these rules in Triton's interpreter.
    r"|^(?=.*triton-cpu)(?=.*(lion8|sgd4|invented8|every_other_rule_resumes|test_coded))"
    r"|test_safety_net\.py.*(lion8|sgd4|adamw[148])"
    r"|tests/(distributed|abuse|step/test_memory)(?!.*local_shards.*fsdp2-inv).*invented8"
    r"|nothing_is_written_around.*triton-cpu-dense"
    r"|stock_model_runs_compiled\[(0-1|1-0|0-0-(dit|llama|t5))"
    r"|when_it_is_wrapped\[(?!unet-fsdp2|llama-fsdp1|t5-ddp)"
    # Each process of a test on several ranks compiles its own kernels.
    r"|zero_refuses_what_would.*\[[13]|under_zero_32_bit.*\[[13]"
    r"|zero_trains_and_resumes.*\[(1-trainer|2-trainer|3-deepspeed)"
    r"|a_trainer_trains_and_resumes.*(accelerate-fsdp2-False|trainer-fsdp2-full)"
    r"|local_shards.*\[(hsdp|fsdp2-tp|zero|fsdp1)-(adamw16|adamw8|lion8|sgd4)"
    r"|goes_on_on_one_and_three.*(adamw16|lion8|sgd4|flattened-adamw|full-adamw8)"
    r"|any_placement_with_uneven.*\(2, 2\).*llvm|so_are_replicas\[(ddp-sh|fsdp2-tp-f)"
    r"|distributed/test_compact.*same_layout.*(hsdp|tp)-(lion8|micro|adamw8)"
    r"|under_each_wrapper_no_stage.*(fsdp1-after|fsdp2-before|ddp-before)"
    r"|any_damage_loads.*(adamw16|adamw8-live|adamw8-compact|sgd4|micro-live)"
    r"|(cut_into_waves.*triton-cpu-inset|non_finite_gradient_shows.*micro.*triton-cpu--)"
    r"|narrower_cpu\[sse2|fsdp2_with_a_tensor_lr_a_sch|the_disk_cache_never|kernels_compile\[sm_(75|80)"
    r"|any_shapes_strides_and_options.*triton-cpu|ten_thousand_steps.*every_adam"
    r"|the_fsdp2_example_resumes|both_parts_run_and_the_report_is_whole"
    # `make cpu-only-check` runs the whole doctor.
    r"|a_healthy_cpu_passes_every_check"
    r"|right_on_every_shape\[triton-cpu-long|stable_in_16_bits\[shape[56]"
    r"|resume_on_the_same_layout_is_bit_for_bit\[(hsdp|fsdp2-tp)-(lion8|sgd4|adamw16)"
)


# Slow kinds of test. Of each such function, `make test` runs the first case and every so manyth.
THINNED = {
    re.compile(r"triton-cpu|test_low_precision\.py"): 5,
    re.compile(r"tests/(distributed|trainers/test_r)"): 3,
    re.compile(
        r"tests/(abuse|compile|backends/(llvm|test_agreement|test_portable)|step/test_(layouts|mem))"
        r"|test_(muon|checkpoint|conformance|statistics|clipping|rounds)\.py"
        r"|test_(muon_options|replacements|grad_bits|ema|sums|micro_adam)\.py"
        r"|test_a_compiled_step_equals_eager|test_it_passes_the_conformance_checks"
    ): 3,
}


def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in [] if os.environ.get("SURESTEP_TEST_ALL") else items:
        is_skipped = EXHAUSTIVE_ONLY.search(item.nodeid)
        for pattern, every in () if is_skipped else THINNED.items():
            if pattern.search(item.nodeid) and "[" in item.nodeid:
                is_skipped = seen[key := item.nodeid.partition("[")[0]] % every
                seen[key] += 1
                break
        if is_skipped:
            item.add_marker(pytest.mark.skip("runs in make test-all"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_trainer_settings():
    yield
    support.reset_accelerate()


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


@pytest.fixture(params=[t for t in support.FAST_TARGETS if t.backend != "portable"], ids=str)
def kernel_target(request):
    """The compiled kernels alone, for tests of hundreds of steps."""
    return request.param
