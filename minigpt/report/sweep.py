"""What a sweep found: its rows, as a table, as JSON and as plots."""

from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minigpt.errors import format_bytes
from minigpt.report.plots import save_plot
from minigpt.report.terminal import finite, format_table, one_line
from minigpt.system.files import write_json, write_text

Against = Literal["cache_bytes", "tokens_read"]
KL = "KL from the full cache, nats per token"
LOWER_IS_BETTER = {"perplexity": "perplexity", "kl": KL, "decode": KL}
METRIC_NAMES = {"contains": "share of right answers", "f1": "token F1"}
BASELINES = {"full": ("black", "*"), "random": ("grey", "x")}
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#d55e00", "#6a3d9a", "#a6a600")
MARKERS = "osD^vP<>"


@dataclass(frozen=True)
class Row:
    cache: str
    budget: int | None
    task: str
    score: float  # a perplexity, a KL divergence, or else the answers' mean score, from 0 to 1
    low: float  # this and `high` are the ends of its 95% confidence interval
    high: float
    cache_bytes: int  # this and `tokens_read` are means over the samples, at the first step that is scored
    tokens_read: float
    samples: int
    difference: float  # this score minus the baseline's
    difference_low: float  # this and `difference_high` are the ends of its paired 95% confidence interval
    difference_high: float
    tied_with: list[tuple[str, int | None]]  # each cache and budget that a paired comparison can't tell from this one
    metric: str | None  # how an answer is scored: contains or f1. None if the task asks no question.


@dataclass(frozen=True)
class SweepResult:
    model: str
    length: int
    question: str
    seed: int
    rows: list[Row]
    baseline: str = "full"

    def __repr__(self) -> str:
        """A table for each task, with the full cache first, and then each budget's methods from best to worst."""
        tables = []
        for task, rows in self._by_task().items():
            sign = 1 if task in LOWER_IS_BETTER else -1
            ranking = sorted(rows, key=lambda row: (row.cache != "full", -(row.budget or 0), sign * row.score))
            header = ["cache", "budget", "score (95% interval)", "difference", "tied with", "stored", "tokens read"]
            table = format_table(header, [_cells(row, ranking) for row in ranking], for_a_file=True)
            tables.append(f"{one_line(self._title(task))}, samples: {rows[0].samples}\n{table}")
            if task not in LOWER_IS_BETTER and rows[0].score == 0:
                tables[-1] += "The full cache scores 0, so this task can't rank the methods on this model.\n"
            if task == "decode":
                tables[-1] += "Unless given evict or every, a scored method evicts once in budget / 8 tokens.\n"
        legend = (
            f"difference: the score minus that of {one_line(self.baseline)}, with its paired 95% interval.\n"
            "tied with: the rows that these samples can't tell from this one, so their order may be luck.\n"
            "Rows with two different budgets are not tested against each other.\n"
        )
        return "\n".join([*tables, legend])

    def plot(self, against: Against = "cache_bytes") -> Figure:
        """A panel for each task, with a line through each method's budgets."""
        by_task = self._by_task()
        figure = Figure(figsize=(2 + 3.6 * len(by_task), 4), layout="constrained")
        panels = figure.subplots(1, len(by_task), squeeze=False)[0]
        for axes, (task, rows) in zip(panels, by_task.items(), strict=True):
            _draw(axes, rows, against)
            axes.set_title(self._title(task).replace(" (", "\n("), fontsize=10, parse_math=False)
            axes.set_ylabel(LOWER_IS_BETTER.get(task) or METRIC_NAMES[str(rows[0].metric)])
        handles, labels = panels[0].get_legend_handles_labels()
        legend = figure.legend(handles, labels, loc="outside right center", frameon=False)
        for label in legend.get_texts():
            label.set_parse_math(False)
        return figure

    def save(self, folder: Path) -> None:
        write_text(folder / "table.txt", repr(self))
        write_json(folder / "results.json", finite(self.as_json()))
        save_plot(self.plot("cache_bytes"), folder / "bytes_stored.png")
        save_plot(self.plot("tokens_read"), folder / "tokens_read.png")

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def _by_task(self) -> dict[str, list[Row]]:
        tasks = dict.fromkeys(row.task for row in self.rows)
        return {task: [row for row in self.rows if row.task == task] for task in tasks}

    def _title(self, task: str) -> str:
        if task in LOWER_IS_BETTER:
            return f"{task} (lower is better)"
        metric = "token F1, " if self._by_task()[task][0].metric == "f1" else ""
        return f"{Path(task).name} ({metric}question {self.question} compression)"


def _cells(row: Row, ranking: list[Row]) -> list[object]:
    style = {"perplexity": ".2f", "kl": ".4f", "decode": ".4f"}.get(row.task, ".0%")
    name = f"{ranking.index(row) + 1:>{len(str(len(ranking)))}}. {row.cache}"
    score = f"{row.score:{style}} ({row.low:{style}} to {row.high:{style}})"
    difference = f"{row.difference:+{style}} ({row.difference_low:+{style}} to {row.difference_high:+{style}})"
    is_baseline = row.difference_low == row.difference_high == 0  # or a method that gives just the same
    ties = [number for number, other in enumerate(ranking, 1) if (other.cache, other.budget) in row.tied_with]
    sizes = [format_bytes(row.cache_bytes), f"{row.tokens_read:,.0f}"]
    return [name, row.budget or "", score, "0" if is_baseline else difference, _as_ranges(ties) or "none", *sizes]


def _as_ranges(numbers: list[int]) -> str:
    """[2, 3, 4, 7] -> "2-4, 7"."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _draw(axes: Axes, rows: list[Row], against: Against) -> None:
    styles = zip(cycle(COLOURS), cycle(MARKERS))
    unit = 2**20 if against == "cache_bytes" else 1
    for name in dict.fromkeys(row.cache for row in rows):
        own = [row for row in rows if row.cache == name]
        colour, marker = BASELINES.get(name) or next(styles)
        x = [getattr(row, against) / unit for row in own]
        axes.plot(x, [row.score for row in own], marker=marker, color=colour, label=one_line(name))
        axes.vlines(x, [row.low for row in own], [row.high for row in own], color=colour, alpha=0.35)
    axes.axhline(rows[0].score, color="black", linestyle=":", linewidth=1)  # the full cache's
    axes.set_xlabel("MiB stored" if against == "cache_bytes" else "tokens read per step")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
