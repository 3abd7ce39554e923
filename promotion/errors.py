"""The errors that users see. Each message says what is wrong, where, and what to do."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class PromotionError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_code = 1


class InputError(PromotionError):
    """The config, the data or an argument is wrong."""

    exit_code = 2


class TooLargeError(InputError):
    """The input is past a stated limit."""


class EventStoreError(PromotionError):
    """The event store is out of reach, or is not the one that a round began with."""


class RegistryError(PromotionError):
    """MLflow is out of reach, or holds something that a person must repair."""


class LeaseLostError(PromotionError):
    """Another process wrote to the journal, so this one must stop."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message, or nothing when no known name is close.

    >>> did_you_mean("trails", ["trials", "seed"])
    ' (did you mean "trials"?)'
    """
    spelling = {option.casefold(): option for option in known}
    close = get_close_matches(name.casefold(), spelling, n=1)
    return f' (did you mean "{spelling[close[0]]}"?)' if close else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, without the stack dumps that some of them append."""
    return without_secrets(str(error)).strip().partition("\n")[0][:300] or type(error).__name__


def model_error(error: BaseException) -> str:
    """The gist of a pyfunc's error. MLflow's own begin with a dump of the input."""
    return first_line(ValueError(str(error).rpartition("Error: ")[2] or type(error).__name__))


def without_secrets(text: str) -> str:
    """Hide the credentials of any URI in `text`."""
    # A password may hold any character. Spaces count as part of one unless a port comes first.
    credentials = r"[^/\s:]*:(?!\d+\b)(?:(?!://).)*@|[^/\s:]*:\S*@|[^/\s]*@"
    text = re.sub(rf"(?<=://)(?:{credentials})", "***@", text)
    names = "password|passwd|pwd|token|secret|odbc_connect"
    return re.sub(rf"(?i)([?&]\w*({names})=)[^&\s]+", r"\1***", text)


def explained(error: Exception) -> PromotionError:
    """Any failure, as one line that is safe to show and to log."""
    if isinstance(error, PromotionError):
        return type(error)(without_secrets(str(error)))
    return PromotionError(without_secrets(f"{type(error).__name__}: {first_line(error)}"))


def quoted(names: Sequence[str], most: int | None = 10) -> str:
    """Names for a message.

    >>> quoted(["a", "b", "c"], most=2)
    '"a", "b", …'
    """
    return ", ".join(
        [*(f'"{name}"' for name in names[:most]), *(["…"] if most and names[most:] else [])]
    )
