"""The log reader's exceptions."""


class LogError(ValueError):
    """A log is unreadable or ambiguous. The message names the file, and the column or the line."""


class BadValue(Exception):
    """A cell cannot be read. `read_log` searches for its line, and raises a `LogError`.

    The search runs only on failure, so no step has to carry line numbers for millions of rows.
    """

    def __init__(self, role: str, text: str, problem: str) -> None:
        super().__init__(role, text, problem)
        self.role, self.text, self.problem = role, text, problem


def excerpt(text: str) -> str:
    """Quotes text from a file, and shortens it for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
