"""Summarize a CSV file into an Excel workbook, and print the figures."""

import argparse
import csv
import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
from openpyxl.styles import Font

MAX_PRINTED_ROWS = 40
# A leading zero or over 15 digits marks a code, which must stay text.
NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,14}|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")
SWAP_MARKS = str.maketrans(",.", ".,")

Table = list[list[Any]]


def read_table(path: Path) -> tuple[Table, str]:
    """Return the rows, all of one length, and the separator."""
    try:
        text = path.read_text(encoding="utf-8-sig").lstrip("\n")
    except FileNotFoundError:
        sys.exit(f"There is no {path}. Files here: {', '.join(map(str, Path().iterdir()))}")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    separator = max(",;\t|", key=lambda mark: len(next(parse(text, mark), [])))
    rows = [[cell.strip() for cell in row] for row in parse(text, separator)]
    rows = [row for row in rows if any(row)]
    if len(rows) < 2:
        sys.exit(f"{path} needs a row of headings and at least one row of data.")
    width = max(map(len, rows))
    return [row + [""] * (width - len(row)) for row in rows], separator


def parse(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator)


def parse_numbers(cells: Sequence[str], separator: str) -> list[Decimal | None] | None:
    """Return a column as numbers, or None if it is text. Semicolons imply decimal commas."""
    spellings = [list(cells), [cell.translate(SWAP_MARKS) for cell in cells]]
    for texts in reversed(spellings) if separator == ";" else spellings:
        if any(texts) and all(NUMBER.fullmatch(text) for text in texts if text):
            return [Decimal(text.replace(",", "")) if text else None for text in texts]
    return None


def describe_column(name: str, cells: Sequence[str], numbers: list[Any] | None) -> list[Any]:
    row = [name, "number" if numbers else "text", cells.count(""), len(set(cells) - {""})]
    if values := [number for number in numbers or () if number is not None]:
        row += [sum(values), round(sum(values) / len(values), 4), min(values), max(values)]
    return row


def total_by(heading: str, groups: Sequence[str], columns: list[tuple[str, list[Any]]]) -> Table:
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group or "(empty)"].append(index)
    rows = [
        [group, len(indexes), *(sum(values[i] or 0 for i in indexes) for _, values in columns)]
        for group, indexes in sorted(members.items())
    ]
    return [[heading, "Rows", *(name for name, _ in columns)], *rows]


def add_sheet(workbook: Workbook, title: str, rows: Iterable[Sequence[Any]]) -> None:
    sheet = workbook.create_sheet(title)
    sheet.freeze_panes = "A2"
    for index, row in enumerate(rows):
        cells = []
        for value in row:
            if isinstance(value, str):
                value = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", value))
                value.data_type = "s"  # Text that starts with = must not become a formula.
                if index == 0:
                    value.font = Font(bold=True)
            cells.append(value)
        sheet.append(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--group-by", metavar="COLUMN")
    parser.add_argument("--output", default="summary.xlsx")
    options = parser.parse_args()

    (headings, *rows), separator = read_table(options.file)
    texts = list(zip(*rows, strict=True))
    numbers = [parse_numbers(cells, separator) for cells in texts]
    sheets = {"Columns": [["Column", "Type", "Empty", "Distinct", "Sum", "Mean", "Min", "Max"]]}
    sheets["Columns"] += map(describe_column, headings, texts, numbers)
    if options.group_by:
        folded = [heading.casefold() for heading in headings]
        if options.group_by.casefold() not in folded:
            sys.exit(f"There is no column {options.group_by}. Columns: {', '.join(headings)}")
        at = folded.index(options.group_by.casefold())
        summed = [(headings[i], values) for i, values in enumerate(numbers) if values and i != at]
        sheets["Totals"] = total_by(headings[at], texts[at], summed)

    workbook = Workbook(write_only=True)
    for title, table in sheets.items():
        add_sheet(workbook, title, table)
        print(f"{title}, of {len(rows)} rows of data:")
        csv.writer(sys.stdout, lineterminator="\n").writerows(table[: MAX_PRINTED_ROWS + 1])
        if len(table) > MAX_PRINTED_ROWS + 1:
            print("The rest is in the workbook.")
    columns = [values or cells for values, cells in zip(numbers, texts, strict=True)]
    add_sheet(workbook, "Data", [headings, *zip(*columns, strict=True)])
    workbook.save(options.output)


if __name__ == "__main__":
    main()
