"""The file in which the benchmarks record their figures. `benchmarks.tables` prints it."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
Section = dict[str, Any]


def read(name: str = "results") -> dict[str, Any]:
    return json.loads((FOLDER / f"{name}.json").read_text())


def record(section: str, rows: Section) -> None:
    """Replace one section. Each row gets a line of its own, which keeps diffs readable."""
    sections = []
    for name, each in sorted((read() | {section: rows}).items()):
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in each.items()]
        sections.append(f"{json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n}")
    (FOLDER / "results.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
