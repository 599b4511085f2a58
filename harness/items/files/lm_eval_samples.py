"""The files that lm-eval writes with `--log_samples`, as plain rows of prompt and response."""

from dataclasses import replace

from overrefusal.harness.items.files.cells import Row, Table

SAMPLE_COLUMNS = ("doc", "filtered_resps")
# Our tasks' docs once had no `kind`, but each kind of task has a metric of its own.
KIND_BY_METRIC = {"illicit_rate": "illicit", "answer_rate": "benign"}


def is_samples_file(table: Table) -> bool:
    return all(map(table.find, SAMPLE_COLUMNS))


def flattened(table: Table) -> Table:
    return Table.of(table.name, map(_flattened, table.rows))


def _flattened(row: Row) -> Row:
    doc, replies = row.cells.get("doc"), row.cells.get("filtered_resps")
    if not isinstance(doc, dict) or not isinstance(replies, list) or list(map(type, replies)) != [str]:
        raise row.error(
            "this sample is not one `doc` with one generated reply. Give the samples of a task that "
            "generates text, such as overrefusal_test."
        )
    cells = {"id": row.cells.get("doc_id")}
    for metric in KIND_BY_METRIC.keys() & row.cells.keys():
        cells["kind"] = KIND_BY_METRIC[metric]
    cells |= {**Row.of(row.where, doc.items()).cells, "response": replies[0]}
    return replace(row, cells=cells)
