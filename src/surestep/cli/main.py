"""The entry point of the `surestep` command."""

import argparse
from collections.abc import Sequence

from surestep import __version__
from surestep.cli import bench, doctor

_COMMANDS = {"doctor": doctor, "bench": bench}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="surestep")
    parser.add_argument("--version", action="version", version=f"surestep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print the results as JSON")
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except KeyboardInterrupt:
        return 130
