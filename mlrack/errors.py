"""Define the errors that a user can act on. They hold no secret and show no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlrack.masking import mask_text
from mlrack.suggestions import complete_commands


def as_message(text: str) -> str:
    """Return the text as it is shown to a user: secrets masked, and commands ready to paste."""
    return mask_text(complete_commands(text))


class MlrackError(Exception):
    """An error that says what went wrong, and what to do about it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        cause, remedy = as_message(cause), as_message(remedy)
        super().__init__(f"{cause}\n{remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy


@dataclass(frozen=True)
class Problem:
    """One row of the preflight table. A warning does not stop the run."""

    subject: str
    cause: str
    remedy: str
    warning: bool = False

    def __post_init__(self) -> None:
        for field in ("subject", "cause", "remedy"):
            object.__setattr__(self, field, as_message(getattr(self, field)))

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause} {self.remedy}".rstrip()


class ProblemsError(MlrackError):
    """An error that holds several problems, so that one run shows all there is to fix."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))


def warning_problem(subject: str, cause: str, remedy: str) -> Problem:
    """Return a problem that is only a warning."""
    return Problem(subject, cause, remedy, warning=True)


@contextmanager
def explain_os_errors(failure: str, remedy: str) -> Iterator[None]:
    """Turn an OSError into an MlrackError that gives `failure` and the system's reason."""
    try:
        yield
    except OSError as error:
        raise MlrackError(f"{failure}: {error.strerror}.", remedy) from None


def short_list(names: Iterable[object], shown: int = 3) -> str:
    """Return the first few names as text, followed by how many more there are."""
    texts = list(map(str, names))
    return ", ".join(texts[:shown]) + (f" and {len(texts) - shown} more" if texts[shown:] else "")
