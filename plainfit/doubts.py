"""What happens when the data is probably not what the user means."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from plainfit.errors import UserError
from plainfit.logs import log

ONLY_WARNS = ContextVar("only_warns", default=False)


def doubt(message: str) -> None:
    """For data that is probably not what the user means. The message names the flag that mends or confirms it."""
    if not ONLY_WARNS.get():
        raise UserError(message)
    log(f"Warning: {message}")


@contextmanager
def only_warning() -> Iterator[None]:
    """A doubt stops nothing here. The audit exists to look at such data, and a stopped run goes on as it began."""
    token = ONLY_WARNS.set(True)
    try:
        yield
    finally:
        ONLY_WARNS.reset(token)
