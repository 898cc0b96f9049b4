"""Let FSDP2 run on the CPU in versions of torch where it runs only on accelerators.

Those versions lack two methods of the CPU's dummy stream, averaging in gloo, and a way to gather
weights on the CPU that autograd does not take for an edit. Supplying them tests surestep against
the FSDP2 and DTensor that GPU users of those versions have.
"""

import torch
from torch import distributed

RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")


def _with_average(collective, result_name):
    def call(*args, op=distributed.ReduceOp.SUM, **options):
        if op != distributed.ReduceOp.AVG:
            return collective(*args, op=op, **options)
        collective(*args, **options)
        result = args[0] if args else options[result_name]
        result.div_(distributed.get_world_size(options.get("group")))
        return None

    return call


def _unseen_by_autograd(split):
    return lambda *args, out, **options: split(*args, out=[part.data for part in out], **options)


def enable_on_cpu():
    if RUNS_ON_CPU:
        return
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
    distributed.all_reduce = _with_average(distributed.all_reduce, "tensor")
    distributed.reduce_scatter_tensor = _with_average(distributed.reduce_scatter_tensor, "output")
    torch.split_with_sizes_copy = _unseen_by_autograd(torch.split_with_sizes_copy)
