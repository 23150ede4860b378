"""What goes wrong with a log."""


class LogError(ValueError):
    """A log is unreadable or ambiguous. The message names the file, and the column or the line."""


class BadValue(Exception):
    """A cell that cannot be read. `read_log` searches for its line, and raises a `LogError`.

    Searching on failure spares every step from carrying line numbers for millions of rows.
    """

    def __init__(self, role: str, text: str, problem: str) -> None:
        super().__init__(role, text, problem)
        self.role, self.text, self.problem = role, text, problem


def shown(text: str) -> str:
    """Text from a file, quoted and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
