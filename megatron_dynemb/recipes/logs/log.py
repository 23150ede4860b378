"""A log in memory."""

from dataclasses import dataclass

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.catalog import Catalog


@dataclass(frozen=True, kw_only=True)
class Log:
    """One entry of each array for each event, in the order of the files.

    `users`, `items` and `actions` are table keys, which `catalog` turns back into ids.
    """

    users: Ints
    items: Ints
    micros: Ints  # microseconds since 1970, in UTC
    actions: Ints | None
    baskets: Ints | None  # None: a user's events of the same time are one basket
    catalog: Catalog
    columns: dict[str, str]  # the column that was read for each role, such as "user"
    dropped: int  # rows left out under `Columns.drop_missing`

    def __len__(self) -> int:
        return len(self.users)
