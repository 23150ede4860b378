"""A table's contents as flat records, out and back in: all that must survive a restart.

Files, state dicts and copies all go through here. Records are on the host, wherever the table is.
"""
