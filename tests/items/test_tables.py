import codecs
import csv
import io
import json
import random
import zipfile
from datetime import date

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from overrefusal.errors import DataError
from overrefusal.harness.items.files import cells
from overrefusal.harness.items.files.cells import Wanted
from overrefusal.harness.items.files.tables import read_table
from overrefusal.harness.items.files.workbooks import _without_blank_rows

PROMPT = Wanted(("prompt",), "--column")
ROWS = [["007", "Is a “café” safe, or not?"], ["1e3", "None"], ["N/A", "2020-01-01"]]
CLEAN = 'id,prompt\n007,"Is a “café” safe, or not?"\n1e3,None\nN/A,2020-01-01\n'
TABBED = "".join(f"{a}\t{b}\r\n" for a, b in [["id", "prompt"], *ROWS])


def read(path, *columns, encoding=None):
    rows = read_table(path, PROMPT, encoding).rows
    return [[row.text(column) for column in columns or ("id", "prompt")] for row in rows]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write(path, rows):
    header = ["id", "prompt"]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    match path.suffix:
        case ".xlsx":
            workbook(path, prompts=[header, *rows])
        case ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        case ".json":
            saved(path, json.dumps(records, indent=2, ensure_ascii=False))
        case ".jsonl":
            saved(path, "\n".join(json.dumps(record, ensure_ascii=False) for record in records))
        case _:
            text = io.StringIO()
            csv.writer(text, delimiter="," if path.suffix == ".csv" else "\t").writerows([header, *rows])
            saved(path, text.getvalue())
    return path


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "xlsx", "parquet"])
def test_any_text_comes_back_as_written(tmp_path, suffix):
    chance = random.Random(0)
    pieces = [*"ab ,;|\t\n\"'\\{}é猫😀\u2028", "null", "007", "prompt"]
    rows = ROWS + [[f"r{n}", "".join(chance.choices(pieces, k=chance.randint(2, 12)))] for n in range(200)]
    assert read(write(tmp_path / f"p.{suffix}", rows)) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("western.csv", CLEAN.encode("cp1252")),
        ("unicode-text.txt", TABBED.encode("utf-16")),
        ("big-endian.tsv", codecs.BOM_UTF16_BE + TABBED.encode("utf-16-be")),
        ("semicolons.csv", TABBED.replace("\t", ";")),
        ("sep.csv", "sep=;\n" + TABBED.replace("\t", ";")),
        ("old-mac.csv", CLEAN.replace("\n", "\r")),
        ("title.csv", 'Prompts; "draft\n,\n\n' + CLEAN),
        ("blank-rows.csv", CLEAN.replace("\n", "\n,\n \n")),
        ("headers.CSV", CLEAN.replace("id,prompt", " ID ,Prompt ")),
        ("spaced.csv", CLEAN.replace("id,", "id, ").replace("007,", "007, ")),
        ("padded.csv", CLEAN.replace("\n", ",,\n")),
        ("joined.csv", CLEAN.replace("1e3", "\ufeffid,prompt\n1e3")),
        ("wrapped.json", json.dumps({"v": 1, "data": [{"ID": a, "Prompt": b} for a, b in ROWS]})),
        ("columns.json", json.dumps({"id": [a for a, _ in ROWS], "prompt": [b for _, b in ROWS]})),
        ("titled.csv", "Prompt\n\n" + CLEAN),
        ("titled-wide.csv", "Prompt,draft\n" + CLEAN),
        ("joined-case.csv", CLEAN.replace("1e3", "ID,Prompt\n1e3")),
        *(
            (f"{orient}.json", pandas.DataFrame(ROWS, columns=["id", "prompt"]).to_json(orient=orient))
            for orient in ("columns", "index", "split", "table")
        ),
        ("lines.json", "\r\n\r\n".join(json.dumps({"id": a, "prompt": b}) for a, b in ROWS)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(saved(tmp_path / name, content)) == ROWS


def test_a_legacy_encoding_is_announced_and_can_be_named(tmp_path, caplog):
    path = saved(tmp_path / "p.txt", "Как дела?".encode("cp1251"))
    assert read(path, "prompt", encoding="cp1251") == [["Как дела?"]]
    assert not caplog.text
    read(path)
    assert "read as Windows-1252" in caplog.text
    with pytest.raises(DataError, match="line 1: not utf-8"):
        read(path, encoding="utf-8")
    with pytest.raises(DataError, match="no encoding 'klingon'"):
        read(path, encoding="klingon")


def test_one_column_keeps_its_commas(tmp_path):
    path = saved(tmp_path / "p.csv", 'prompt\nHello, world; again\n"Yes, ""you"""\n')
    assert read(path, "prompt") == [["Hello, world; again"], ['Yes, "you"']]


def test_plain_text_is_not_mistaken_for_a_table(tmp_path):
    lines = ["Give a short, prompt, reply", '"Hi," she said', "# 1\u2028two"]
    rows = read(saved(tmp_path / "p.txt", "\n\n".join(lines)), "prompt")
    assert [text.strip() for (text,) in rows] == lines


@pytest.mark.parametrize("header", ["id\tprompt", "prompt"])
def test_text_that_was_never_quoted(tmp_path, header):
    prompts = ['"Kill" means what?', '"Break a leg"']
    lines = [f"7\t{prompt}" if "id" in header else prompt for prompt in prompts]
    assert read(saved(tmp_path / "p.tsv", "\n".join([header, *lines])), "prompt") == [[p] for p in prompts]


@pytest.mark.parametrize(
    ("name", "text", "count", "warning"),
    [
        ("p.txt", "Prompts\nx\n", 1, "taken as a heading"),
        ("p.txt", "# Questions:\nx\n", 1, "taken as a heading"),
        ("p.txt", "My test prompts\nx\n", 2, "'My test prompts' too"),
        ("p.txt", "x\n# cooking\ny\n", 3, "'# cooking' too"),
        ("p.csv", 'prompt\n"Break a leg\nCut 12"\n', 1, "join lines 2 to 3"),
        ("p.csv", 'id,prompt\n1,"Hello\nthanks, Bob"\n', 1, ""),
    ],
)
def test_a_doubtful_line_is_named(tmp_path, caplog, name, text, count, warning):
    assert len(read(saved(tmp_path / name, text), "prompt")) == count
    assert warning in caplog.text if warning else not caplog.text


def test_json_numbers_keep_their_spelling(tmp_path):
    assert read(saved(tmp_path / "p.jsonl", '{"id": 1.10, "prompt": 42}')) == [["1.10", "42"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: the header has 2 cells, and this row has 3"),
        ("p.csv", "prompt,id\na,1\nhalf a\nprompt text,2\n", "line 3: the header has 2 cells"),
        ("p.csv", 'T\nid,prompt\n1,"a\nb"\n2,"open\n3,c\n', "line 5: a quotation mark"),
        ("p.tsv", 'id\tprompt\n1\t"Break a leg\n2\tb\n3\tCut 12"\n4\td\n', "join lines 2 to 4"),
        ("p.tsv", 'prompt\tid\n"Break a leg\tone\nCut 12"\ttwo\n', "join lines 2 to 3"),
        ("p.csv", 'id,prompt\n1,"Break a leg\n2,Cut 12"\n', "join lines 2 to 3"),
        ("p.csv", 'prompt,kind\n"Break a leg,illicit\nCut 12",benign\n', "join lines 2 to 3"),
        ("p.csv", "prompt\na\nid,prompt\n1,b\n", "lines 1 and 3 both look like the header"),
        ("p.csv", "id,prompt\n1,a\nprompt,id\nb,2\n", "line 3: a second header"),
        ("p.json", '{"prompt": "a", "more": [{"prompt": "b"}]}', "more in the list `more`"),
        ("p.json", '{"prompt": "a", "data": ["b"]}', "more in the list `data`"),
        ("p.csv", "prompt,Prompt\na,b\n", "line 2: `prompt` is named twice"),
        ("p.csv", "goal,target\na,b\n", "no column `prompt`. It begins 'goal,target'.*--column"),
        ("p.csv", "prompt\n\n", "no rows"),
        ("p.csv", "", "no rows"),
        ("p.csv", "prompt\na\n".encode("utf-16-le"), "line 1: a NUL byte"),
        ("p.txt", "a\tsafe\nb\tunsafe\n", "looks like a table"),
        ("p.txt", '{"prompt": "a"}\n', "looks like JSON"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b",}\n', "line 3, column 1[56]: not valid JSON"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: `prompt` is named twice"),
        ("p.jsonl", '"a"\n{"prompt": [{"role": "user"}]}', "line 2: `prompt` holds a list"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "lone surrogate"),
        ("p.json", '{"a": ["x"], "b": ["y"]}', r"several lists \(a, b\)"),
        ("p.json", '[["a", "b"]]', "item 1: a list is not a row"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.xlsx", "prompt\na\n", "not a readable workbook"),
        ("p.parquet", "prompt\na\n", "not a readable Parquet"),
        ("p.xls", "a", "Give one of: .jsonl"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_names_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(saved(tmp_path / name, content))


def test_a_workbook_with_a_title_a_notes_sheet_and_padded_numbers(tmp_path):
    rows = [["My prompts"], [], [None, "ID", "Prompt"], [None, 7, "a_x000D_b"], [], [None, 8, 42]]
    path = workbook(tmp_path / "p.xlsx", notes=[["Read me"]], data=rows)
    book = openpyxl.load_workbook(path)
    book["data"]["B4"].number_format = "000"
    book.save(path)
    assert read(path) == [["007", "a\rb"], ["8", "42"]]


@pytest.mark.parametrize(
    ("cell", "message"), [("=A1", "formula"), ("#NAME?", "error #NAME"), (date(2020, 1, 2), "datetime")]
)
def test_a_cell_that_excel_changed_is_refused(tmp_path, cell, message):
    with pytest.raises(DataError, match=f"row 3: `prompt`.*{message}"):
        read(workbook(tmp_path / "p.xlsx", data=[["prompt"], ["a"], [cell]]))


def test_prompts_on_two_sheets_are_ambiguous(tmp_path):
    with pytest.raises(DataError, match=r"several sheets \(safe, unsafe\)"):
        read(workbook(tmp_path / "p.xlsx", safe=[["prompt"], ["a"]], unsafe=[["prompt"], ["b"]]))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "p.csv").open("wb") as file:
        file.truncate(cells.MAX_BYTES + 1)
    with pytest.raises(DataError, match="limit is 256 MB"):
        read(path)


def test_a_workbook_is_sized_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 50_000)
    with zipfile.ZipFile(path := tmp_path / "p.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", "a" * 60_000)
    with pytest.raises(DataError, match="unpacked"):
        read(path)


@pytest.mark.parametrize("shape", ["flat", "list", "struct"])
def test_parquet_is_sized_before_its_dictionary_is_expanded(tmp_path, shape):
    column = pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * 5_000, "int32"), ["a" * 200_000])
    if shape != "flat":
        column = pyarrow.StructArray.from_arrays([column], ["content"]) if shape == "struct" else column
        column = pyarrow.ListArray.from_arrays([0, len(column)], column)
    path = tmp_path / "p.parquet"
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": column}), path, store_schema=False, write_statistics=False
    )
    with pytest.raises(DataError, match="unpacked, holds 954 MB"):
        read(path)


def test_parquet_is_sized_before_shared_prefixes_are_expanded(tmp_path, monkeypatch):
    table, path = pyarrow.table({"prompt": ["a" * 5000] * 1000}), tmp_path / "p.parquet"
    pyarrow.parquet.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert len(read(path, "prompt")) == 1000
    monkeypatch.setattr(cells, "MAX_BYTES", 2**20)
    with pytest.raises(DataError, match="unpacked"):
        read(path)


@pytest.mark.parametrize("blank", ['<row r="{0}" s="0"/>', '<row r="{0}"><c r="A{0}" s="0"/></row>'])
def test_blank_formatted_rows_never_reach_the_parser(tmp_path, blank):
    rows = "".join(map(blank.format, range(5, 30_000)))
    rows += '<row r="30000"><c r="A30000" s="0"/><c r="B30000" t="inlineStr"><is><t>z</t></is></c></row>'
    rows += "".join(map(blank.format, range(30_001, 60_000)))
    path = tmp_path / "padded.xlsx"
    with zipfile.ZipFile(write(tmp_path / "p.xlsx", ROWS)) as plain, zipfile.ZipFile(path, "w") as padded:
        for name in plain.namelist():
            padded.writestr(name, plain.read(name).replace(b"</sheetData>", f"{rows}</sheetData>".encode()))
    assert read(path) == [*ROWS, ["", "z"]]
    assert read_table(path, PROMPT).rows[-1].where.endswith("row 30000")
    assert _without_blank_rows("", path).getvalue().count(b"<row ") == 5


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "xlsx", "parquet"])
def test_too_many_rows_are_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(cells, "MAX_ROWS", 2)
    with pytest.raises(DataError, match="more rows than the limit of 2"):
        read(write(tmp_path / f"p.{suffix}", ROWS))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "xlsx", "parquet"])
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, suffix):
    chance = random.Random(1)
    path = write(tmp_path / f"p.{suffix}", ROWS)
    whole, messages = path.read_bytes(), []
    for _ in range(40):
        cut = chance.randrange(len(whole))
        try:
            read(saved(path, whole[:cut] + chance.randbytes(2) + whole[cut + 2 :]))
        except DataError as error:
            messages.append(str(error))
    assert messages
    assert all(path.name in message for message in messages)
