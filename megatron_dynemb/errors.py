"""The one exception that this package raises."""


class TableError(RuntimeError):
    """A table was given bad input, or is set up in a way that cannot train.

    An error in a collective operation is raised on every rank that takes part in it.
    """


def table_error(name: object, problem: str) -> TableError:
    """An error that starts with the table's name."""
    return TableError(f"table {name!r}: {problem}")
