"""Parquet files, sized before they are expanded."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import MAX_BYTES, Row, check_row_count, check_size

_BYTES_PER_VALUE = 16


def read_parquet(name: str, path: Path) -> Iterator[Row]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_row_count(name, file.metadata.num_rows)
            size = 0
            for part in _sizes(path, file.metadata):
                check_size(f"{name}, unpacked,", size := size + part)
            table = file.read()
        columns = [column.to_pylist() for column in table.columns]
        # `datasets` stores a class label as a number, and its names beside the schema.
        notes = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{name} is not a readable Parquet file ({error}). Write it again.") from error
    features = notes.get("info", {}).get("features", {})
    for index, column in enumerate(table.column_names):
        if isinstance(feature := features.get(column), dict) and "names" in feature:
            columns[index] = list(map(dict(enumerate(feature["names"])).get, columns[index]))
    for number, cells in enumerate(zip(*columns, strict=True), 1):
        yield Row.of(f"{name}, row {number}", zip(table.column_names, cells, strict=True))


def _sizes(path: Path, metadata: Any) -> Iterator[int]:
    """The expanded size, bit by bit. A file states its size with each repeated text counted once."""
    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    for group in groups:
        for index, column in enumerate(columns):
            chunk = group.column(index)
            size = chunk.num_values * max(column.length or 0, _BYTES_PER_VALUE)
            yield max(size, chunk.total_uncompressed_size) if column.physical_type != "BYTE_ARRAY" else size
    if (stated := sum(group.total_byte_size for group in groups)) > MAX_BYTES:
        yield stated
    for number, group in enumerate(groups):
        texts = {i: group.column(i) for i, each in enumerate(columns) if each.physical_type == "BYTE_ARRAY"}
        packed = [index for index, chunk in texts.items() if "DELTA" not in " ".join(chunk.encodings)]
        # The others can't be read as a dictionary, so they come a few rows at a time.
        longest = sum(texts[index].total_uncompressed_size for index in texts.keys() - packed)
        with pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=packed) as file:
            rows = max(1, MAX_BYTES // 4 // max(longest, 1024))
            for batch in file.iter_batches(rows, [number], use_threads=False):
                yield sum(map(_text_size, batch.columns))


def _text_size(array: Any) -> int:
    if isinstance(array, pyarrow.ExtensionArray):
        return _text_size(array.storage)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_text_size, array.flatten()))
    if pyarrow.types.is_nested(array.type):
        return _text_size(array.values)
    if isinstance(array, pyarrow.DictionaryArray) and not pyarrow.types.is_primitive(array.type.value_type):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths).as_py() or 0)
    return 0 if pyarrow.types.is_primitive(array.type) else int(array.nbytes)
