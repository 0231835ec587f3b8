"""What happens when the data is probably not what the user means."""

from plainfit.errors import UserError
from plainfit.logs import log
from plainfit.options import Config


def doubt(cfg: Config, message: str) -> None:
    """Stops the command. The message names the cause, and the flag that mends or confirms it.

    The audit exists to look at such data, and a stopped run goes on as it began, so those only say it."""
    if not getattr(cfg, "only_warns", False):
        raise UserError(message)
    log(f"Warning: {message}")
