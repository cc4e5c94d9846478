"""The arguments that several commands share."""

from argparse import ArgumentParser

RUN_HELP = "a run's name, the start of its id, or its folder"


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help=f"{RUN_HELP} (default: the newest)")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
