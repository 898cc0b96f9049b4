"""Specialise the kernels of sums on a variant, and launch them."""

from surestep.backends.contract import (
    NO_SIDE,
    Addresses,
    Hyper,
    SideData,
    Span,
    Variant,
)
from surestep.backends.triton import source, sums
from surestep.backends.triton.launching import (
    LaunchTables,
    address_columns,
    launcher,
    wide_columns,
)
from surestep.backends.triton.port import Port
from surestep.rules.expressions import COLUMN, GROUP, ROW


class SumLaunch:
    def __init__(self, kernel: "SumKernel", spans: list[Span]) -> None:
        self._kernel, self._first, self._count = kernel, spans[0], len(spans)
        self._tables = LaunchTables(kernel.port, kernel.variant, spans, sums.TILE, sums.SHARES)

    def is_atomic(self) -> bool:
        return False

    def __call__(self, addresses: Addresses, hyper: Hyper, side: SideData = NO_SIDE) -> None:
        kernel, port, span, count = self._kernel, self._kernel.port, self._first, self._count
        if not len(self._tables.tiles):
            return
        with port.guard():
            tiles, *found = self._tables.on_device(addresses, side, port.stream())
            for (kept, *_), launch, output in zip(
                kernel.variant.rule.side.sums, kernel.launches, side.sums
            ):
                if kept in (ROW, COLUMN):
                    lines = output.shape[1]
                    segments = -(-span.length // lines // sums.SEGMENT)
                    shares = port.scratch(count * segments * lines)
                    launch(count * segments * -(-lines // sums.OUTPUTS), *found, shares)
                else:
                    shares = port.scratch(count * sums.SHARES).zero_()
                    launch(len(self._tables.tiles), tiles, *found, shares)
                own = output if kept == GROUP else output[span.member : span.member + count]
                own += shares.view(len(own), -1, own.shape[1]).sum(1)


class SumKernel:
    def __init__(self, variant: Variant, port: Port) -> None:
        self.variant, self.port, self.launches = variant, port, []
        for index, (kept, *_) in enumerate(variant.rule.side.sums):
            kernel, constants = (
                sums.over_tensors,
                {"WIDE_COLUMNS": wide_columns(variant), "TILE": sums.TILE, "SHARES": sums.SHARES},
            )
            if kept in (ROW, COLUMN):
                kernel, constants = (
                    sums.over_lines,
                    {
                        "IS_ROW": kept == ROW,
                        "OUTPUTS": sums.OUTPUTS,
                        "DEPTH": sums.DEPTH,
                        "SEGMENT": sums.SEGMENT,
                    },
                )
            constants |= {"COLUMNS": address_columns(variant), "TERM": source.term(variant, index)}
            self.launches.append(launcher(port, kernel, {"num_warps": sums.WARPS}, **constants))

    def bind(self, spans: list[Span]) -> SumLaunch:
        return SumLaunch(self, spans)
