import csv
import io
import random

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from clod_torch import ClodError
from clod_torch.data.results import read_rows
from clod_torch.io import csv_results

FORMULA_NAMES = [
    "=1+1",
    "+a",
    "-a.jpg",
    "@sum(a1)",
    "\t=a",
    "\r=a",
    " =a",
    "a;=1+1",
    'a;"=1',
    "a\n=b",
]
CONVERTIBLE_NAMES = [
    "007",
    "1e5",
    "1-2",
    "mar1",
    "3 pm",
    "50%",
    "true",
    "none",
    "NA",
    "#N/A",
    " a ",
]
PLAIN_NAMES = ["000005.jpg", "2024-01-02.png", 'a "b", c.jpg', "猫.jpg", "a\r\nb", "it's", "may"]
NAMES = [*FORMULA_NAMES, *CONVERTIBLE_NAMES, *PLAIN_NAMES, "'a", "''", "a;'b"]
TABLE = "file_name,class_name,score,x1,y1,x2,y2\na.jpg,'007,0.5,1.25,2,30,40.5\n"


def write_names(path, dtype=torch.float32):
    """Write one detection for each of `NAMES`, as its file name and class, and return them."""
    boxes = (torch.rand(len(NAMES), 2, 2, dtype=dtype) * 5000).sort(1).values.flatten(1)
    scores = torch.rand(len(NAMES), dtype=dtype) ** 20
    detections = [
        {"boxes": boxes[[label]], "scores": scores[[label]], "labels": torch.tensor([label])}
        for label in range(len(NAMES))
    ]
    csv_results.write_results(path, NAMES, detections, NAMES)
    return boxes, scores


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("file_name", ["results.csv", "results", "results.json"])
def test_results_are_read_back_exactly(tmp_path, dtype, file_name):
    boxes, scores = write_names(tmp_path / file_name, dtype)
    actual = read_rows(tmp_path / file_name, [])
    assert actual.images == NAMES
    assert actual.classes == [" ".join(name.lower().split()) for name in NAMES]
    assert_close((actual.boxes.to(dtype), actual.scores.to(dtype)), (boxes, scores), atol=0, rtol=0)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_under_any_delimiter(tmp_path, delimiter):
    write_names(tmp_path / "results.csv")
    text = (tmp_path / "results.csv").read_bytes().decode()
    assert text.startswith("\ufeff")
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    assert [cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))] == []


def test_pandas_reads_every_name_as_text(tmp_path):
    _, scores = write_names(tmp_path / "results.csv")
    table = pd.read_csv(tmp_path / "results.csv")
    assert tuple(table.columns) == csv_results.COLUMNS
    cells = dict(zip(NAMES, table.file_name, strict=True))
    assert [cells[name] for name in PLAIN_NAMES] == PLAIN_NAMES
    assert [cells[name] for name in CONVERTIBLE_NAMES] == [f"'{name}" for name in CONVERTIBLE_NAMES]
    assert table.score.tolist() == pytest.approx(scores.tolist())


def test_unescape_name_reverses_escape_name():
    rng = random.Random(0)
    for _ in range(5000):
        name = "".join(rng.choices("'\"=-;, \t\r\n1ae", k=rng.randint(1, 6)))
        assert csv_results.unescape_name(csv_results.escape_name(name)) == name


@pytest.mark.parametrize(
    "options", [{}, {"sep": ";", "decimal": ","}, {"decimal": ","}, {"sep": "\t"}]
)
def test_resaved_table_gives_the_same_results(tmp_path, options):
    boxes, _ = write_names(tmp_path / "results.csv")
    table = pd.read_csv(tmp_path / "results.csv").assign(note="checked")
    table.iloc[:, ::-1].to_csv(tmp_path / "resaved.csv", lineterminator="\r\n", **options)
    actual = csv_results.read_results(tmp_path / "resaved.csv")
    assert actual.images == NAMES
    assert torch.equal(actual.boxes.float(), boxes)


@pytest.mark.parametrize(
    "text",
    [
        f"sep=,\n{TABLE}",
        f"Detections,,\n\n{TABLE},,,,,,\n\n",
        TABLE.replace(",", " , "),
        TABLE.replace("file_name", "File Name").replace("\n", ",,\r"),
        TABLE.replace("0.5,1.25,2,30", "5E-01,30,2,1.25"),
    ],
)
def test_edited_table_gives_the_same_results(tmp_path, text):
    (tmp_path / "results.csv").write_text(text)
    actual = csv_results.read_results(tmp_path / "results.csv")
    assert (actual.images, actual.classes, actual.scores.tolist()) == (["a.jpg"], ["007"], [0.5])
    assert actual.boxes.tolist() == [[1.25, 2, 30, 40.5]]


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"", "no header row"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (TABLE.replace("score", "confidence").encode(), "with the columns score$"),
        (TABLE.replace("y2", "y2,x1").encode(), "x1 twice"),
        (TABLE.replace("0.5,1", "50%,1").encode(), "line 2: '50%' is not a number"),
        (TABLE.replace("a.jpg", "").encode(), "line 2: file_name is empty"),
        (TABLE.replace(",40.5", "").encode(), "line 2: it has 6 cells"),
        (TABLE.replace(".25", ",25").encode(), "line 2: it has 8 cells"),
        (TABLE.replace("30", '"1,300"').encode(), "line 2: .*one decimal separator"),
        (TABLE.replace("0.5,1.25,2,30,40.5", '1,1,2,3,"1,300"').encode(), "may be a decimal or"),
        (TABLE.replace("a.jpg", '"a.jpg').encode(), "line 2: unexpected end"),
        ("".join(f'"{line}"\n' for line in TABLE.split()).encode(), "one quoted cell"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, contents, message):
    (tmp_path / "results.csv").write_bytes(contents)
    with pytest.raises(ClodError, match=message):
        csv_results.read_results(tmp_path / "results.csv")
