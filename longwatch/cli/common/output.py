"""Printing for people and for programs. Text from a cluster or a signal cannot control the terminal."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
import yaml
from rich.cells import cell_len, set_cell_size

from longwatch.cli.common.options import option
from longwatch.core.text import one_line
from longwatch.kube import Json

output_option = option("--output", "-o", type=click.Choice(["text", "json"]), default="text")


def say(*lines: str, err: bool = False) -> None:
    click.echo("".join(one_line(line, sys.maxsize).rstrip() + "\n" for line in lines), nl=False, err=err)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Print columns as kubectl does. On a terminal, the last one is cut so that each row fits on one line."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) + 3 for column in zip(*cells, strict=True)][:-1]
    room = max(shutil.get_terminal_size().columns - sum(widths), 30) if sys.stdout.isatty() else sys.maxsize
    say(*("".join(map(set_cell_size, row, widths)) + _cut(row[-1], room) for row in cells))


def yaml_lines(value: Any) -> list[str]:
    """Format plain JSON as YAML. Characters that a terminal would hide or obey are escaped."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    if not text.replace("\n", "").isprintable():
        text = yaml.safe_dump(value, sort_keys=False, width=sys.maxsize)
    return text.splitlines()


def indented(lines: Iterable[str], by: int = 2) -> list[str]:
    return [" " * by + line for line in lines]


def age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(int(seconds), 0)}s"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _cut(text: str, room: int) -> str:
    return text if cell_len(text) <= room else set_cell_size(text, room - 1) + "…"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads `y` as a boolean and `1e3` as a number, and PyYAML would not quote them.
        ambiguous = data.lower() in ("y", "n") or data[:1].isdigit()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def manifest_yaml(documents: list[Json]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)
