"""Edits that tests make to rows, and a way to see that a folder was left alone."""

import json

import pyarrow as pa
import pyarrow.parquet as pq


def contents(folder):
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def edit_lines(file, edit):
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    edit(rows)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def edit_parquet(file, edit):
    table = pq.read_table(file)
    rows = table.to_pylist()
    edit(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)
