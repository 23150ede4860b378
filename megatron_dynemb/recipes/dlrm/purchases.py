"""Reads The Complete Journey's purchases in time order, and keeps their labels separate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from numpy.typing import NDArray

import megatron_dynemb as de

Integers = NDArray[np.int64]
Labels = NDArray[np.bool_]

DAY = 86_400
ATTRIBUTES = ("manufacturer_id", "department", "brand", "product_category", "product_type")
_DISCOUNTS = ("retail_disc", "coupon_disc", "coupon_match_disc")


@dataclass(frozen=True, kw_only=True)
class Purchases:
    """The model's inputs. Prices, quantities and discounts are left out, as they leak labels.

    Basket `b` is `products_N[offsets[b]:offsets[b + 1]]`, and baskets are sorted by time.
    """

    households_B: Integers
    stores_B: Integers
    seconds_B: Integers
    offsets: Integers
    products_N: Integers
    catalog_C: Integers
    """Every product once, sorted."""
    attributes_CA: Integers
    """The keys of their `ATTRIBUTES`."""


def read(transactions: Path, catalog: Path) -> tuple[Purchases, Labels]:
    """Returns the purchases, and whether each had a discount of any kind."""
    inputs = "transaction_timestamp", "basket_id", "household_id", "store_id", "product_id"
    table = _columns(transactions, *inputs, *_DISCOUNTS)
    table = table.set_column(0, inputs[0], table[inputs[0]].cast(pyarrow.timestamp("s")))
    seconds, baskets, households, stores, products = (
        _numbers(table[name].cast(pyarrow.int64())) for name in inputs
    )
    order_N = np.lexsort((baskets, seconds))
    starts_B = np.flatnonzero(np.diff(baskets[order_N], prepend=baskets[order_N[:1]] - 1))
    firsts_B, catalog_C = order_N[starts_B], np.unique(products)
    purchases = Purchases(
        households_B=households[firsts_B],
        stores_B=stores[firsts_B],
        seconds_B=seconds[firsts_B],
        offsets=np.append(starts_B, len(order_N)),
        products_N=products[order_N],
        catalog_C=catalog_C,
        attributes_CA=_attributes(catalog, catalog_C),
    )
    discounted = np.logical_or.reduce([_numbers(table[name]) != 0 for name in _DISCOUNTS])
    return purchases, np.asarray(discounted)[order_N]


def _attributes(path: Path, catalog_C: Integers) -> Integers:
    """Returns the products' attribute keys. A missing value gets the key of the empty string."""
    table = _columns(path, "product_id", *ATTRIBUTES)
    places = {product: place for place, product in enumerate(table["product_id"].to_pylist())}
    places_C = [places.get(product, -1) for product in catalog_C.tolist()]
    columns = []
    for name in ATTRIBUTES:
        texts = [text or "" for text in table[name].cast(pyarrow.string()).to_pylist()]
        distinct, index_C = np.unique(np.array([*texts, ""])[places_C], return_inverse=True)
        columns.append(de.hash_keys(distinct.tolist()).numpy()[index_C])
    return np.stack(columns, axis=1)


def _columns(path: Path, *names: str) -> pyarrow.Table:
    with pyarrow.parquet.ParquetFile(path) as file:
        return file.read(columns=list(names)).select(names)


def _numbers(column: pyarrow.ChunkedArray) -> NDArray[Any]:
    return np.from_dlpack(column.combine_chunks())  # pyarrow's own conversion imports pandas
