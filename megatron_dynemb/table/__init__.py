"""One rank's state of a table, and the table's placement on the ranks."""
