"""The rows of the benchmark's table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.process import Measurement

HEADER = "| Work | Median (range) |\n|---|---|"


@dataclass(frozen=True)
class Row:
    work: str
    figure: str

    def __str__(self) -> str:
        return f"| {self.work} | {self.figure} |"


def timing(work: str, seconds: Sequence[float]) -> Row:
    spread = f" ({min(seconds):.2f} to {max(seconds):.2f})" if seconds[1:] else ""
    return Row(work, f"{median(seconds):.2f} s{spread}")


def ratio(against: str, ours: Iterable[float], theirs: Iterable[float]) -> Row:
    return Row(f"&emsp;against {against}", f"{median(ours) / median(theirs):.3f}")


def amount(what: str, values: Iterable[float]) -> Row:
    return Row(f"&emsp;{what}", f"{median(values):.0f}")


def growth(few: Sequence[Measurement], many: Sequence[Measurement]) -> Iterator[Row]:
    for what, field in (("time", "seconds"), ("peak memory, MB", "megabytes")):
        small, large = (median(getattr(each, field) for each in side) for side in (few, many))
        yield Row(f"&emsp;{what}", f"{small:.3g} to {large:.3g}: {large / small:.2f} times")
