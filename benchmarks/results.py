"""The rows of the benchmark's table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.process import Measurement


@dataclass(frozen=True)
class Row:
    work: str
    figure: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {None: "", True: "yes", False: "**no**"}[self.met]
        return f"| {self.work} | {self.figure} | {self.target} | {verdict} |"


HEADER = "| Work | Median (range) | Target | Met |\n|---|---|---|---|"


def timing(work: str, seconds: Sequence[float]) -> Row:
    return Row(work, f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def ratio(against: str, ours: Iterable[float], theirs: Iterable[float], most: float) -> Row:
    value = median(ours) / median(theirs)
    return Row(f"&emsp;against {against}", f"{value:.3f}", f"at most {most:g}", value <= most)


def amount(what: str, values: Iterable[float], limit: float) -> Row:
    value = median(values)
    return Row(f"&emsp;{what}", f"{value:.0f}", f"under {limit:g}", value < limit)


def growth(few: Sequence[Measurement], many: Sequence[Measurement], most: float) -> Iterator[Row]:
    for what, field in (("time", "seconds"), ("peak memory, MB", "megabytes")):
        small, large = (median(getattr(each, field) for each in side) for side in (few, many))
        figure = f"{small:.3g} to {large:.3g}: {large / small:.2f} times"
        yield Row(f"&emsp;{what}", figure, f"at most {most:g} times", large / small <= most)
