"""What happens when the data is probably not what the user means."""

from plainfit.errors import UserError
from plainfit.logs import log
from plainfit.options import Config, has_old_rules


def doubt(cfg: Config, message: str) -> None:
    """Stops the command. The message names the cause, and the flag that mends or confirms it.

    The audit exists to look at such data, and an older run goes on as it began, so those only say it."""
    if not (getattr(cfg, "only_inspects", False) or has_old_rules(cfg, 5)):
        raise UserError(message)
    log(f"Warning: {message}")
