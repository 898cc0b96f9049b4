"""Tables in Markdown, and the marked places in the manual where they go."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

_MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WEIGHTS = {"float32": "fp32", "bfloat16": "bf16"}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def spread(
    values: Sequence[float], form: str = ".2f", middle: Callable[..., float] = statistics.median
) -> str:
    """Return the middle value, and the range if there is one."""
    if not values:
        return "-"
    # Rounding first, and adding 0, keeps a tiny negative value from showing as -0.000.
    rounded = (float(format(each(values), form)) + 0 for each in (min, middle, max))
    low, mid, high = (format(value, form) for value in rounded)
    return mid + ("" if low == high else f" ({low} to {high})")


def filled(page: str, tables: Mapping[str, Callable[[], str]]) -> str:
    return _MARKED.sub(lambda match: f"{match[1]}\n{tables[match[2]]()}\n{match[3]}", page)
