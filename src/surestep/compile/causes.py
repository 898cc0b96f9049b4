"""From the text of a failed guard to the cause of a recompile, and its fix."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    name: str
    pattern: str
    fix: str


# The first that matches counts: a weight of another shape belongs to another module.
CAUSES = (
    Cause("dtype", r"dtype mismatch", "cast the inputs to one dtype"),
    Cause("requires_grad", r"requires_grad mismatch", "expected once; keep it the same otherwise"),
    Cause("mode", r"GLOBAL_STATE changed|\.training\b", "expected once for eval or autocast"),
    Cause(
        "cache",
        r"past_key_value|\.layer_idx\b|\.layers\[\d+\]\.(is_initialized|keys|values)",
        "pass use_cache=False to train",
    ),
    Cause(
        "another module",
        r"\._(modules|parameters|buffers)\b|___check_(obj|type)_id\((L\[')?(self|fn|mod|args)",
        "several blocks share this function; use surestep.compile_blocks",
    ),
    Cause(
        "strides",
        r"stride mismatch|\.stride\(\)\[",
        "call .contiguous() on the input, or always pass it in one memory format",
    ),
    Cause(
        "shape", r"(size|rank) mismatch|\.size\(\)\[", "pad to a few sizes, or pass dynamic=True"
    ),
    Cause("Python number", r"== -?\d[\d.e+-]*$", "pass the changing number as a tensor"),
)


_ALIKE_FOR_ALL_BLOCKS = ("dtype", "requires_grad", "mode", "cache")


def for_another_module(cause: str, is_like_the_others: bool) -> str:
    """Return what a cause comes down to, when the recompile is a module's first compile."""
    is_kept = cause in _ALIKE_FOR_ALL_BLOCKS or (cause == "strides" and is_like_the_others)
    return cause if is_kept else "another module"


def fix(cause: str, is_in_block: bool) -> str:
    if cause == "another module" and is_in_block:
        return "none needed: these blocks differ, and no limit applies"
    return next((known.fix for known in CAUSES if known.name == cause), "keep this the same")


def classify(reason: str) -> str:
    """Return the name of the cause, or the reason itself if it is not a known one."""
    guard = reason.partition("  #")[0].strip()
    return next((cause.name for cause in CAUSES if re.search(cause.pattern, guard)), guard)
