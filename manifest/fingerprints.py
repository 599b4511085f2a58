"""Fingerprints of rows, taken over canonical JSON lines.

Parquet bytes differ between pyarrow versions, and `Dataset._fingerprint` can stay the same when rows change.
Published manifests hold these values, so the canonical form can never change.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def _canonical(row: Mapping[str, Any]) -> bytes:
    return _ENCODER.encode(dict(row)).encode("ascii") + b"\n"


def row_fingerprint(row: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(_canonical(row))


def fingerprint(rows: Iterable[Mapping[str, Any]]) -> str:
    """Depends on every value and on the order of the rows, but not on the order of their keys."""
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(_canonical(row))
    return digest.hexdigest()
