import csv
import gzip
import json
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from grpojax import Refusal
from grpojax.config.sections import DataConfig
from grpojax.data.rows import read_rows
from grpojax.data.stream import prompt_at

WANTED = [('Café: 1, "2"; 3?', "18"), ("two\nlines", "0.5")]
RECORDS = [{"question": WANTED[0][0], "answer": 18.0}, {"question": WANTED[1][0], "answer": 0.5}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'question,answer\n"Café: 1, ""2""; 3?",18\n"two\nlines",0.5\n'


def table(delimiter):
    return CSV.replace(",answer", f"{delimiter}answer").replace('",', f'"{delimiter}')


def read(source, **keys):
    return [
        (row.prompt, row.answer)
        for row in read_rows(source, "data.train", DataConfig(train="", **keys))
    ]


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.encode("utf-16-be")),
        ("a.JSONL.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json", JSONL),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", table(";")),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Sums, week 3\n\n" + CSV + ",\n"),
        ("a.csv", "Question\n" + CSV.replace("question,answer", " QUESTION , Answer")),
        ("a.tsv", table("\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, content):
    assert read(written(tmp_path, name, content)) == WANTED


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (
            'prompt,answer\nThanks,praise\n"Hi, how?",question\nSlow,problem\n',
            [("Thanks", "praise"), ("Hi, how?", "question"), ("Slow", "problem")],
        ),
        ("prompt,kind\na,question\nb,x\n", [("a", None), ("b", None)]),
        ("prompt\nanswer\nquestion\n", [("answer", None), ("question", None)]),
        ("Question\nquestion,level\na,1\n", [("a", None)]),
        ("Exported,today\nprompt,answer\na,1\n", [("a", "1")]),
        (
            'prompt,answer\n"  def f():\n    ""x"" "," 1"\n b ,2\n',
            [('  def f():\n    "x" ', "1"), ("b", "2")],
        ),
        (
            "prompt,answer\na,18.0\nb,1e-05\nc,3.10\nd,007\n",
            [("a", "18"), ("b", "0.00001"), ("c", "3.10"), ("d", "007")],
        ),
    ],
)
def test_a_tables_header_and_cells_are_read_as_meant(tmp_path, content, wanted):
    assert read(written(tmp_path, "a.csv", content)) == wanted


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "|", "\t"])
@pytest.mark.parametrize(
    "rows", ['"So, 2 + 2?~4\n\n3 + 3?~6\nA board of 5"~5', '2 + 2?~"four\nA board?~5"']
)
def test_rows_that_a_stray_quote_swallows_are_refused(tmp_path, delimiter, rows):
    content = f"prompt~answer\n1 + 1?~2\n{rows}\n".replace("~", delimiter)
    with pytest.raises(Refusal, match="line 3: a quote opens a cell that runs to line"):
        read(written(tmp_path, "a.csv", content))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_text_with_a_delimiter_on_every_line_is_one_cell(tmp_path, delimiter):
    rows = [
        ("Dear Bob,\nwell, how are you?", "Fine, thanks.\nAnd you, Ann?"),
        ("How much?", "It is $1,200.\n#### 1,200"),
        ("int a;\nint b;", "2"),
        ("def f():\n\treturn", "1"),
        ('He said "no", and left.\n"Why", she asked, "not?"', "x"),
    ]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    assert read(tmp_path / "a.csv") == rows


@pytest.mark.parametrize("indent", [None, 1])
def test_json_rows_are_whole_wherever_the_reading_pauses(tmp_path, indent):
    records = [
        {"prompt": "é😀\n" * (n * n % 97 + 20_000 * (n % 1000 == 0)) + "?", "answer": n, "x": None}
        for n in range(5000)
    ]
    path = written(tmp_path, "a.json", json.dumps(records, indent=indent))
    assert read(path) == [(record["prompt"], str(record["answer"])) for record in records]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_huge_line_is_refused_without_being_held(tmp_path, name):
    os.truncate(written(tmp_path, name, "name"), 3 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="line 1"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_a_row_may_hold_many_megabytes_of_tests(tmp_path):
    row = json.dumps({"prompt": "a", "private_test_cases": "b" * 20_000_000})
    assert read(written(tmp_path, "a.jsonl", row)) == [("a", None)]


@pytest.mark.parametrize("text", ['{"prompt": "' + "a" * 2**19, " " * 2**19], ids=["row", "gap"])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.setattr("grpojax.data.files.MAX_ROW_CHARACTERS", 2**18)
    with pytest.raises(Refusal, match=r"line \d: the row holds over"):
        read(written(tmp_path, "a.jsonl", JSONL + text))


def test_a_folder_from_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_list(RECORDS)).save_to_disk(tmp_path, num_shards={"train": 2})
    assert read(tmp_path / "train") == WANTED
    with pytest.raises(Refusal, match=r"Name the one to use: .*train"):
        read(tmp_path)


def test_a_folder_warns_of_the_files_that_it_leaves_unread_but_not_of_images(tmp_path, caplog):
    for name in ("rows.csv", "more.xlsx", "0.png", "1.JPG"):
        written(tmp_path, name, CSV)
    assert read(tmp_path) == WANTED
    assert caplog.messages == ["data.train: not read as data: more.xlsx"]


def test_a_column_named_image_may_hold_other_things():
    assert read([{"prompt": "a", "image": "python:3.12", "images": []}]) == [("a", None)]


def test_folders_globs_parquet_lists_and_objects(tmp_path):
    from datasets import Dataset

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    written(tmp_path, "b.csv", CSV)
    for source in (
        tmp_path,
        f"{tmp_path}/*",
        [tmp_path / "a.parquet", f"{tmp_path}/*.csv"],
        RECORDS * 2,
        Dataset.from_list(RECORDS * 2),
    ):
        assert read(source) == WANTED * 2


def test_a_data_set_repository_gives_the_named_config_and_split(tmp_path):
    written(tmp_path, "x.jsonl", JSONL)
    written(tmp_path, "y.jsonl", '{"question": "no"}\n')
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": f"{name}.jsonl"}]}
        for name in "yx"
    ]
    written(tmp_path, "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read({"hub": str(tmp_path), "config": "x", "split": "test"}) == WANTED
    with pytest.raises(Refusal, match="could not be loaded"):
        read({"hub": str(tmp_path), "config": "x", "split": "train"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": "cut', "a.jsonl, line 4: this row is not JSON"),
        ("a.jsonl", JSONL + '{"question": null}', "line 3: 'question' must be text"),
        ("a.jsonl", JSONL + "7", "line 3: a row must be an object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is repeated"),
        ("a.jsonl", '{"question": "a", "problem": "b"}', "Set data.prompt_field"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', "the answer is nan"),
        ("a.jsonl", '{"prompt": ' + "[" * 99_999, "nested over 32"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "nested over 32"),
        ("a.jsonl", JSONL.encode("cp1252"), "line 1: byte 0xe9 is not UTF-8"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot be read"),
        ("a.json", json.dumps(RECORDS)[:-1], "not closed"),
        ("a.csv", CSV + "1,2,3\n", "line 5 has 3 cells"),
        ("a.csv", CSV + '"open,3\nnext,4\n', "line 5: unexpected end"),
        ("a.csv", "question,Answer,answer\na,1,2\n", "differ only in case"),
        ("a.tsv", 'prompt\tanswer\n"Who?\tI\n1+1\t2\n5"\t3\n', "line 2: a quote opens .* line 4"),
        ("a.csv", "text,label\nHi,praise\nHow?,question\nOh,praise\n", "no field is the prompt"),
        ("a.jsonl", '{"prompt": "a", "images": [{"path": "1.png"}]}', "'images' holds an image"),
        ("a.jsonl", '{"prompt": "a"}\n' * 9000 + '{"prompt": a}', "line 9001, column 12"),
        ("a.jsonl", b'{"prompt": "a"}\n' * 9000 + b"\xe9a", "line 9001: byte 0xe9"),
        ("a.json", json.dumps(RECORDS) + "\n[]", "line 2: text follows"),
        ("a.parquet", "text", "not readable as Parquet"),
        ("a.xlsx", "", "must end in one of"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=message):
        read(written(tmp_path, name, content))


def test_a_transform_maps_each_row_and_one_that_forgets_to_return_is_named(tmp_path):
    code = written(
        tmp_path, "t.py", "def ask(row): return {'prompt': row['q'] + '!'}\ndef drop(row): pass\n"
    )
    rows = written(tmp_path, "a.csv", "Title\nq,answer\nx,1\n")
    assert read(rows, transform=f"{code}:ask") == [("x!", "1")]
    with pytest.raises(Refusal, match=r"data\.transform returned None for all"):
        read(rows, transform=f"{code}:drop")


@pytest.mark.parametrize(
    "totals", ["Total,,3", ',GRAND TOTAL:,"$1,200.50"', "Sum,2 rows,=SUM(C2:C3)", "4,Subtotal,"]
)
def test_a_row_of_totals_is_left_out_and_named(tmp_path, caplog, totals):
    rows = f"kind,prompt,answer\n,Total,1\nsum,1 + 1,2\n{totals}\nSum,How many?,2\n{totals}\n\n"
    found = read(written(tmp_path, "a.csv", rows))
    assert [prompt for prompt, _ in found] == ["Total", "1 + 1", "How many?"]
    assert "line 4 holds totals" in caplog.text and "line 6 holds totals" in caplog.text


def test_each_epoch_has_every_row_once_in_a_new_order():
    first, second = (
        [prompt_at(range(20), draw, 7, True) for draw in range(start, start + 20)]
        for start in (0, 20)
    )
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
