"""Writes logs for the reader's tests, and lists what it made of them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_dynemb.recipes.logs import Columns, LogError, read_log

SECOND = 10**6


def written(path, content):
    """Text, bytes, or a dict of columns for Parquet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def events(path, **options):
    """(user id, item id, seconds) for each event."""
    log = read_log(path, Columns(**options))
    users, items = log.catalog.user_ids(log.users), log.catalog.item_ids(log.items)
    return list(zip(users, items, (log.micros / SECOND).tolist(), strict=True))


def refusal(path, *, items=None, **options):
    """The message, with the log's folder left out."""
    with pytest.raises(LogError) as caught:
        read_log(path, Columns(**options), items=items)
    assert str(caught.value).startswith(str(path.parent))
    return str(caught.value).replace(f"{path.parent}/", "")
