"""How a subcommand gives up."""


class CommandError(Exception):
    """Shown to the user as a message with no traceback, and ends the command with `status`."""

    def __init__(self, message: str, *, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
