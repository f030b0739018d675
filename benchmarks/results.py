"""Figures, their targets, and the tables that show them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median


class NotDone(Exception):
    """The work that was to be measured did not happen, so there is no figure."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotDone(otherwise)


@dataclass(frozen=True)
class Figure:
    """With a baseline, `at_most` bounds the ratio of the medians. Without, it bounds the worst sample."""

    work: str
    unit: str
    samples: Sequence[float]
    at_most: float | None = None
    against: str = ""
    baseline: Sequence[float] = ()

    @property
    def ratio(self) -> float | None:
        return median(self.samples) / median(self.baseline) if self.baseline else None

    @property
    def met(self) -> bool | None:
        if self.at_most is None:
            return None
        return (max(self.samples) if self.ratio is None else self.ratio) <= self.at_most


@dataclass
class Result:
    """What one scenario found. `cpu` holds, by side, each measured turn's seconds by process."""

    scenario: str
    figures: list[Figure] = field(default_factory=list)
    cpu: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    costs: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str = ""
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return not self.error and all(figure.met is not False for figure in self.figures)


def render(results: Sequence[Result], setting: Mapping[str, str]) -> str:
    header = ["Scenario", "Work", "Longwatch", "Compared with", "Ratio", "Target", "Result"]
    rows = [[result.scenario, *_cells(figure)] for result in results for figure in result.figures]
    rows += [[r.scenario, r.error.splitlines()[0], "", "", "", "", "**failed**"] for r in results if r.error]
    cpu = [
        (f"{result.scenario}: {side}", {name: median(t.get(name, 0) for t in turns) for name in turns[0]})
        for result in results
        for side, turns in result.cpu.items()
    ]
    blocks = [
        _table(header, rows),
        "Figures are medians, with the range in brackets. A target that is no ratio binds the worst sample.",
        "\n".join(f"- {result.scenario}: {note}" for result in results for note in result.notes),
        _grid("Cost in Temporal", [row for result in results for row in result.costs.items()]),
        _grid("CPU seconds per turn", cpu),
        "\n".join(f"- {name}: {value}" for name, value in setting.items()),
    ]
    return "\n\n".join(filter(None, blocks))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


def _cells(figure: Figure) -> list[str]:
    compared = f"{figure.against} {_spread(figure.baseline, figure.unit)}" if figure.baseline else ""
    bound = "x" if figure.baseline else figure.unit
    return [
        figure.work,
        _spread(figure.samples, figure.unit),
        compared,
        "" if figure.ratio is None else f"{figure.ratio:.2f} x",
        "" if figure.at_most is None else f"at most {number(figure.at_most)} {bound}".strip(),
        {None: "", True: "met", False: "**missed**"}[figure.met],
    ]


def _spread(samples: Sequence[float], unit: str) -> str:
    middle, low, high = f"{number(median(samples))} {unit}".strip(), min(samples), max(samples)
    return middle if low == high else f"{middle} ({number(low)} to {number(high)})"


def _grid(title: str, rows: Sequence[tuple[str, Mapping[str, float]]]) -> str:
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    cells = [[label, *(number(row[name]) if name in row else "" for name in columns)] for label, row in rows]
    return _table([title, *columns], cells) if rows else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
