"""Results as CSV that a spreadsheet can open without evaluating or converting a name."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.io import files
from clod_torch.io.records import Results, sort_corners
from clod_torch.io.results_builder import collect_results
from clod_torch.structures import Detections, normalize_class_name

COLUMNS = ("file_name", "class_name", "score", "x1", "y1", "x2", "y2")
_ENCODING = "utf-8-sig"  # without a BOM, Excel decodes the file in a legacy code page
_DELIMITERS = ",;\t"
_MAX_HEADER_LINE = 20

#: A cell also starts inside a name, for a spreadsheet whose delimiter is not the comma.
_CELL_START = r"(?:\A|(?<=[;\t\r\n]))"
_ESCAPE_POSITION = re.compile(_CELL_START + r"""(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20]|')""")
_ESCAPE_MARK = re.compile(_CELL_START + "'")
#: Text that spreadsheets or pandas read as a Boolean, an error or a missing value.
_RESERVED_WORD = re.compile(r"(?i)true|false|nan|n/?a|<na>|null|none|inf(inity)?|#.*|1\.#\w+")
#: The words that may occur in a number, a date or a time.
_NUMERIC_WORD = re.compile(
    r"(?i)[etz]|[ap]m?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def _is_converted_on_import(name: str) -> bool:
    """Return whether a spreadsheet may trim `name`, or read it as a value of another type."""
    if name != name.strip() or _RESERVED_WORD.fullmatch(name):
        return True
    words = re.findall(r"[^\W\d]+", name)
    return any(map(str.isdecimal, name)) and all(map(_NUMERIC_WORD.fullmatch, words))


def escape_name(name: str) -> str:
    """Put an apostrophe before a name that would not stay text. `unescape_name` reverses it."""
    text = _ESCAPE_POSITION.sub("'", name)
    return f"'{text}" if not text.startswith("'") and _is_converted_on_import(name) else text


def unescape_name(cell: str) -> str:
    """Return the name in a cell. Surrounding whitespace is kept only after an apostrophe."""
    return _ESCAPE_MARK.sub("", cell if cell.startswith("'") else cell.strip())


def _format_name(name: str) -> str:
    return '"' + escape_name(name).replace('"', '""') + '"'


def _format_numbers(values: Tensor) -> list[str]:
    """Return the shortest text that identifies each value in its dtype, in row-major order."""
    values = values if values.dtype == torch.float64 else values.float()
    return [str(value) for value in values.cpu().numpy().flat]


def _write_rows(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with files.open_text_output(path, _ENCODING) as file:
        file.write(",".join(columns) + "\r\n")
        file.writelines(",".join(row) + "\r\n" for row in rows)


def write_results(
    path: Path, file_names: Sequence[str], detections: Sequence[Detections], classes: Sequence[str]
) -> None:
    """Write a row of `COLUMNS` for each detection. `detections` has one record for each file."""
    class_cells = [_format_name(name) for name in classes]

    def iter_rows() -> Iterator[Sequence[str]]:
        for file_name, record in zip(file_names, detections, strict=True):
            file_cell = _format_name(file_name)
            columns = map(_format_numbers, [record["scores"], *record["boxes"].unbind(1)])
            for label, *numbers in zip(record["labels"].tolist(), *columns, strict=True):
                yield file_cell, class_cells[label], *numbers

    _write_rows(path, COLUMNS, iter_rows())


def write_class_scores(
    path: Path, file_names: Sequence[str], scores: Tensor, classes: Sequence[str]
) -> None:
    """Write `scores` [images, classes] as a row of file name, class name and score for each."""
    class_cells = [_format_name(name) for name in classes]
    rows = (
        (file_cell, *cells)
        for file_cell, image_scores in zip(map(_format_name, file_names), scores, strict=True)
        for cells in zip(class_cells, _format_numbers(image_scores), strict=True)
    )
    _write_rows(path, COLUMNS[:3], rows)


def is_csv_file(path: Path) -> bool:
    """Return whether `path` has a table's suffix, or starts as this module's output does."""
    has_table_suffix = files.get_suffix(path) in (".csv", ".tsv") and not path.is_dir()
    return has_table_suffix or files.starts_with(path, ",".join(COLUMNS[:3]).encode(_ENCODING))


class _Header(NamedTuple):
    """The header row. `indices` are the positions of `COLUMNS` among its `cell_count` cells."""

    line_number: int
    delimiter: str
    indices: list[int]
    cell_count: int


def _read_header(lines: Iterator[str]) -> _Header:
    """Consume `lines` up to the header, which may follow a title or Excel's `sep=` line."""
    missing = list(COLUMNS)
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = ["_".join(cell.lower().split()) for cell in cells]
            if repeated := [name for name in COLUMNS if names.count(name) > 1]:
                raise ValueError(f"line {line_number} has the column {repeated[0]} twice")
            if ",".join(COLUMNS) in names and line.startswith('"'):
                raise ValueError(
                    "each row is one quoted cell: import the original file into the spreadsheet "
                    "with the comma as its delimiter"
                )
            missing = min(missing, [name for name in COLUMNS if name not in names], key=len)
            if not missing:
                indices = [names.index(name) for name in COLUMNS]
                return _Header(line_number, delimiter, indices, len(names))
    raise ValueError(f"it has no header row with the columns {', '.join(missing)}")


class _NumberParser:
    """Parses one file's numbers, which must all have the same decimal separator."""

    def __init__(self) -> None:
        self._separator: str | None = None
        self._ambiguous_cell: str | None = None
        self._has_decimal_comma = False

    def parse_cell(self, cell: str) -> float:
        separator = "," if "," in cell else "." if "." in cell else None
        if separator and self._separator not in (None, separator):
            raise ValueError(
                f"{cell!r} has {separator!r}, but earlier numbers have {self._separator!r}: "
                "use one decimal separator, and no thousands separator"
            )
        self._separator = separator or self._separator
        if separator == "," and cell.count(",") == 1 and "." not in cell:
            if _GROUPED_INTEGER.fullmatch(cell.strip()):
                self._ambiguous_cell = cell
            else:
                self._has_decimal_comma = True
            cell = cell.replace(",", ".")
        return files.parse_finite_float(cell)

    def check_ambiguity(self) -> None:
        """Raise `ValueError` if every comma could also be a thousands separator."""
        if self._ambiguous_cell and not self._has_decimal_comma:
            raise ValueError(
                f"the comma in {self._ambiguous_cell!r} may be a decimal or a thousands separator: "
                "use a decimal point, and no thousands separator"
            )


def _select_cells(row: Sequence[str], header: _Header) -> list[str]:
    """Return a row's cells for `COLUMNS`, none of which may be empty."""
    if len(row) <= max(header.indices) or any(map(str.strip, row[header.cell_count :])):
        raise ValueError(f"it has {len(row)} cells, but the header has {header.cell_count}")
    cells = [row[index] for index in header.indices]
    for name, cell in zip(COLUMNS, cells, strict=True):
        if not cell.strip():
            raise ValueError(f"{name} is empty")
    return cells


def read_results(path: Path) -> Results:
    """Read a UTF-8 table that has `COLUMNS`, in any order and among any others.

    The delimiter, a comma, a semicolon or a tab, is the header's. Empty rows are skipped.
    """
    lines = io.StringIO(files.read_text(path), newline="")
    parse_file_name = cache(unescape_name)
    parse_class_name = cache(lambda cell: normalize_class_name(unescape_name(cell)))
    numbers = _NumberParser()
    with (
        files.wrap_file_errors(path, "cannot read CSV results", csv.Error),
        collect_results() as builder,
    ):
        header = _read_header(lines)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if not any(map(str.strip, row)):
                    continue
                file_cell, class_cell, *number_cells = _select_cells(row, header)
                score, *corners = map(numbers.parse_cell, number_cells)
                box, _ = sort_corners(corners)
                builder.add(parse_file_name(file_cell), parse_class_name(class_cell), box, score)
        except (ValueError, csv.Error) as error:
            line_number = header.line_number + reader.line_num
            raise ClodError(f"{path}: line {line_number}: {error}") from error
        numbers.check_ambiguity()
        return builder.build()
