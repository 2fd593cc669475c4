"""Digests of the items that a model trained on, by which `compare` leaves those out."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any, cast

import numpy as np

from ....core.arrays import Array
from ....runtime.bundle import DIGEST


def item_digests(items: Iterable[object]) -> Array:
    """Digests texts and series as a holdout has them. An id or a label changes nothing."""
    found = (
        blake2b(encode_item(item), digest_size=DIGEST.itemsize).digest()
        for item in cast(Iterable[Mapping[str, Any]], items)
    )
    return np.frombuffer(b"".join(found), DIGEST)


def encode_item(item: Mapping[str, Any]) -> bytes:
    if "values" in item:  # in single precision, so that a trip through CSV changes nothing
        with np.errstate(over="ignore"):
            return bytes(np.nan_to_num(item["values"].astype("<f4") + 0).tobytes())
    return f"{item['text'].strip()}\0{item.get('pair', '').strip()}".encode()
