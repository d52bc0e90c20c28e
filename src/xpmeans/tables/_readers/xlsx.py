"""Appending a column to a worksheet by patching the XML of its xlsx file.

The spreadsheet libraries rebuild a workbook from the features that they support, and would lose drawings, controls
and the cached results of formulas.
"""

import io
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa

WORKBOOK_MEMBER = "xl/workbook.xml"
MAX_SHEET_COLUMNS = 2**14


def _compile_range_regex(tag_names: bytes) -> re.Pattern[bytes]:
    """Compile a regex for the `ref` range of these tags. The group `start` is all that precedes the last column."""
    return re.compile(
        rb"""(?P<start><(?:\w+:)?(?:%b)\s[^>]*?\bref=["'][A-Z]+(?P<first_row>\d+):)""" % tag_names
        + rb"(?P<last_column>[A-Z]+)(?P<last_row>\d+)"
    )


# A tag may have a namespace prefix. A row or cell without a reference (r="B7") follows the previous one.
ROW_TAG_REGEX = re.compile(rb"<(?:\w+:)?row\b(?P<attributes>[^>]*?)(?P<self_closing>/?)>")
CELL_REGEX = re.compile(rb"<(?:\w+:)?c\b(?P<attributes>[^>]*?)(?:/>|>.*?</(?:\w+:)?c\s*>)", re.DOTALL)
LAST_NONEMPTY_CELL_REGEX = re.compile(rb".*(?P<tag><(?:\w+:)?c\b[^>]*(?<!/)>)(?!\s*</).*?</(?:\w+:)?c\s*>", re.DOTALL)
REFERENCE_REGEX = re.compile(rb"""\sr=["'](?P<column>[A-Z]*)(?P<row>\d+)""")
STYLE_ATTRIBUTE_REGEX = re.compile(rb"""\ss=["'][^"']*["']""")
SPANS_ATTRIBUTE_REGEX = re.compile(rb"""\sspans=["'][^"']*["']""")
MERGED_RANGE_REGEX = _compile_range_regex(b"mergeCell")
DIMENSION_RANGE_REGEX = _compile_range_regex(b"dimension")
TABLE_RANGE_REGEX = _compile_range_regex(b"table")
SORTABLE_RANGE_REGEX = _compile_range_regex(b"table|autoFilter|sortState")
HIDDEN_COLUMNS_REGEX = re.compile(rb"""<(?:\w+:)?col\s[^>]*?\bhidden=["'](?:1|true)[^>]*/>""")


@dataclass
class XlsxSheet:
    """A worksheet inside the original bytes of its xlsx or xlsm file."""

    content: bytes  # the whole workbook
    member_name: str  # the sheet's XML file in the archive
    sheet_index: int
    has_macros: bool
    is_template: bool

    @classmethod
    def from_workbook(cls, content: bytes, sheet_name: str) -> XlsxSheet | None:
        """Locate `sheet_name` in a workbook. Return None for other formats, such as binary workbooks."""
        archive = ZipFile(io.BytesIO(content))
        content_type = re.search(rb"(sheet|template)\.(macroEnabled\.)?main\+xml", archive.read("[Content_Types].xml"))
        if not content_type:
            return None
        sheets = ElementTree.fromstring(archive.read(WORKBOOK_MEMBER)).findall(".//{*}sheet")
        sheet_index = {sheet.get("name"): index for index, sheet in enumerate(sheets)}[sheet_name]
        relationship_id = {key.rpartition("}")[2]: value for key, value in sheets[sheet_index].items()}["id"]
        member_name = _read_relationships(archive, WORKBOOK_MEMBER, "/worksheet")[relationship_id]
        return cls(
            content,
            member_name,
            sheet_index,
            has_macros=bool(content_type[2]),
            is_template=content_type[1] == b"template",
        )

    def read_xml(self) -> tuple[bytes, bytes, bytes]:
        """Return the XML of the workbook, of its styles (empty if it has none) and of this sheet."""
        archive = ZipFile(io.BytesIO(self.content))
        styles_xml = b"".join(map(archive.read, _read_relationships(archive, WORKBOOK_MEMBER, "/styles").values()))
        return archive.read(WORKBOOK_MEMBER), styles_xml, archive.read(self.member_name)

    def write_with_column(self, file: BinaryIO, new_cells: pa.Array) -> None:
        """Write the workbook to `file` with `new_cells`, a string or null for each row, appended to this sheet.

        Adjacent filters and tables are extended to the new column; otherwise sorting them would misalign the labels.
        """
        archive = ZipFile(io.BytesIO(self.content))
        values = new_cells.to_pylist()
        sheet_xml, column_number = _append_column(archive.read(self.member_name), values)
        workbook_xml = _extend_filter_name(archive.read(WORKBOOK_MEMBER), self.sheet_index, column_number)
        patched_members = {self.member_name: sheet_xml, WORKBOOK_MEMBER: workbook_xml}
        for name in _read_relationships(archive, self.member_name, "/table").values():
            patched_members[name] = _extend_table(archive.read(name), values, column_number)
        # The default compression level takes several times as long, and saves little space.
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=2) as output_archive:
            for name in dict.fromkeys(archive.namelist()):
                with output_archive.open(name, "w") as output_member:
                    output_member.write(patched_members.get(name) or archive.read(name))


def _read_relationships(archive: ZipFile, member_name: str, type_suffix: str) -> dict[str, str]:
    """Return the targets of the member's relationships whose type ends in `type_suffix`, by relationship id."""
    directory, file_name = posixpath.split(member_name)
    name_by_lowercase = {name.lower(): name for name in archive.namelist()}
    if not (relationships_member := name_by_lowercase.get(f"{directory}/_rels/{file_name}.rels".lower())):
        return {}
    target_paths = {
        element.attrib["Id"]: posixpath.normpath(posixpath.join("/", directory, element.attrib["Target"]))[1:].lower()
        for element in ElementTree.fromstring(archive.read(relationships_member))
        if element.attrib["Type"].endswith(type_suffix)
    }
    return {key: name_by_lowercase[path] for key, path in target_paths.items() if path in name_by_lowercase}


@cache
def parse_column_letters(letters: bytes) -> int:
    """Convert column letters to a column number starting at 1: b"AB" is 28."""
    return sum((letter - 64) * 26**exponent for exponent, letter in enumerate(reversed(letters)))


def _format_column_letters(column_number: int) -> bytes:
    """Convert a column number starting at 1 to column letters: 28 is b"AB"."""
    if not column_number:
        return b""
    quotient, remainder = divmod(column_number - 1, 26)
    return _format_column_letters(quotient) + bytes([65 + remainder])


@dataclass(slots=True)
class _RowLocation:
    """The byte offsets of a non-empty row in the XML of a sheet."""

    number: int  # starting at 1
    opening_tag: slice
    values_end: int  # after the last non-empty cell; any later cells have only formatting
    cells_end: int  # after all the cells
    last_column: int  # the column number of the last non-empty cell
    last_cell_tag: bytes  # the opening tag of that cell


def _iter_nonempty_rows(xml: bytes, namespace_prefix: bytes) -> Iterator[_RowLocation]:
    """Yield the location of each row of the sheet that has a value."""
    row_number = 0
    cells_end = 0
    sheet_data_end = xml.rfind(b"</%bsheetData" % namespace_prefix)  # a control's anchor also has a "row" element
    while row_tag := ROW_TAG_REGEX.search(xml, cells_end, sheet_data_end):
        reference = REFERENCE_REGEX.search(row_tag["attributes"])
        row_number = int(reference["row"]) if reference else row_number + 1
        cells_start = row_tag.end()
        cells_end = cells_start if row_tag["self_closing"] else xml.index(b"</%brow" % namespace_prefix, cells_start)
        if last_cell := LAST_NONEMPTY_CELL_REGEX.match(xml, cells_start, cells_end):
            values_end = last_cell.end()
            last_cell_tag = last_cell["tag"]
            if reference := REFERENCE_REGEX.search(last_cell_tag):
                last_column = parse_column_letters(reference["column"])
            else:
                last_column, _ = list(_iter_cells(xml, cells_start, values_end, 0))[-1]
            yield _RowLocation(row_number, slice(*row_tag.span()), values_end, cells_end, last_column, last_cell_tag)


def _iter_cells(xml: bytes, start: int, end: int, previous_column: int) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Yield the column number and match of each cell in `xml[start:end]`, which follows `previous_column`."""
    column_number = previous_column
    for cell in CELL_REGEX.finditer(xml, start, end):
        reference = REFERENCE_REGEX.search(cell["attributes"])
        column_number = parse_column_letters(reference["column"]) if reference else column_number + 1
        yield column_number, cell


def iter_sheet_cells(xml: bytes) -> Iterator[tuple[int, int, re.Match[bytes]]]:
    """Yield the zero-based row and column, and the `CELL_REGEX` match, of each cell up to its row's last value."""
    for row in _iter_nonempty_rows(xml, _find_namespace_prefix(xml)):
        for column_number, cell in _iter_cells(xml, row.opening_tag.stop, row.values_end, 0):
            yield row.number - 1, column_number - 1, cell


def _find_namespace_prefix(xml: bytes) -> bytes:
    """Return the prefix of a sheet's tags, such as b"x:", or b"" if they have none."""
    return match[1] if (match := re.search(rb"<(\w+:|)sheetData\b", xml)) else b""


def _append_column(xml: bytes, values: list[str | None]) -> tuple[bytes, int]:
    """Return the XML of a sheet with `values` in the first free column, and that column's number.

    `values` has a label, a column name or None for each row, starting at row 1.
    """
    namespace_prefix = _find_namespace_prefix(xml)
    rows_and_values = [
        (row, value)
        for row in _iter_nonempty_rows(xml, namespace_prefix)
        if row.number <= len(values) and (value := values[row.number - 1])
    ]
    if len(rows_and_values) != len(values) - values.count(None):
        raise ValueError("The sheet's rows were not found in its XML; save it again, or write .csv or .parquet.")
    rows = [row for row, _ in rows_and_values]
    column_number = _find_free_column(xml, rows)
    letters = _format_column_letters(column_number)

    offset = rows[0].opening_tag.start  # the XML before this offset is already in `fragments`
    preamble = DIMENSION_RANGE_REGEX.sub(
        lambda match: match["start"] + max(match["last_column"], letters, key=parse_column_letters) + match["last_row"],
        xml[:offset],
    )
    fragments = [HIDDEN_COLUMNS_REGEX.sub(lambda match: _unhide_column(match[0], column_number), preamble)]
    for row, value in rows_and_values:
        is_column_name = value[0].isalpha()
        # The new cell replaces `xml[start:stop]`. It takes the style of a formatted empty cell in its position;
        # failing that, a column name takes the style of the last header cell.
        start = stop = row.values_end
        style_source = row.last_cell_tag if is_column_name else b""
        for cell_column, cell in _iter_cells(xml, row.values_end, row.cells_end, row.last_column):
            if cell_column == column_number:
                start, stop = cell.span()
                style_source = cell["attributes"]
            elif cell_column < column_number:
                start = stop = cell.end()
        style = b"".join(STYLE_ATTRIBUTE_REGEX.findall(style_source))
        value_template = b' t="inlineStr"><is><t>%b</t></is></c>' if is_column_name else b"><v>%b</v></c>"
        new_cell = b'<c r="%b%d"%b' % (letters, row.number, style) + value_template % value.encode()
        if namespace_prefix:
            new_cell = re.sub(rb"</?", rb"\g<0>" + namespace_prefix, new_cell)
        row_tag = SPANS_ATTRIBUTE_REGEX.sub(b"", xml[row.opening_tag])
        fragments += xml[offset : row.opening_tag.start], row_tag, xml[row.opening_tag.stop : start], new_cell
        offset = stop
    return b"".join([*fragments, _extend_sortable_ranges(xml[offset:], column_number)]), column_number


def _find_free_column(xml: bytes, rows: list[_RowLocation]) -> int:
    """Return the number of the first column to the right of all values and merged ranges in `rows`."""
    merged_columns = [
        parse_column_letters(match["last_column"])
        for match in MERGED_RANGE_REGEX.finditer(xml, rows[-1].cells_end)
        if int(match["first_row"]) <= rows[-1].number and rows[0].number <= int(match["last_row"])
    ]
    column_number = 1 + max([*(row.last_column for row in rows), *merged_columns])
    if column_number > MAX_SHEET_COLUMNS:
        raise ValueError("The sheet has no free column for the labels; write .csv or .parquet.")
    return column_number


def _unhide_column(hidden_element: bytes, column_number: int) -> bytes:
    """Split a <col> element that hides a range of columns, so that `column_number` is visible."""
    bounds_regex = re.compile(rb"""\b(min|max)=["'](\d+)["']""")
    min_column, max_column = sorted(int(number) for _, number in bounds_regex.findall(hidden_element))
    if not min_column <= column_number <= max_column:
        return hidden_element
    tag_start, other_attributes = bounds_regex.sub(b"", hidden_element).split(maxsplit=1)
    template = b'%b min="%d" max="%d" %b'
    elements = [template % (tag_start, column_number, column_number, b'width="9"/>')]
    if min_column < column_number:
        elements.insert(0, template % (tag_start, min_column, column_number - 1, other_attributes))
    if column_number < max_column:
        elements.append(template % (tag_start, column_number + 1, max_column, other_attributes))
    return b"".join(elements)


def _extend_sortable_ranges(xml: bytes, column_number: int) -> bytes:
    """Extend each table, filter and sort range that ends directly before `column_number` to include it."""
    previous_letters = _format_column_letters(column_number - 1)
    letters = _format_column_letters(column_number)

    def extend_range(match: re.Match[bytes]) -> bytes:
        return match["start"] + letters + match["last_row"] if match["last_column"] == previous_letters else match[0]

    return SORTABLE_RANGE_REGEX.sub(extend_range, xml)


def _extend_filter_name(workbook_xml: bytes, sheet_index: int, column_number: int) -> bytes:
    """Extend the defined name `_FilterDatabase`, the workbook's copy of a sheet's filter range, to `column_number`."""
    name_pattern = rb"""definedName(?=[^>]*_FilterDatabase)[^>]*localSheetId=["']%d["'][^<]*:\$""" % sheet_index
    range_pattern = rb"(%b)%b(?=\$)" % (name_pattern, _format_column_letters(column_number - 1))
    return re.sub(range_pattern, rb"\g<1>" + _format_column_letters(column_number), workbook_xml)


def _extend_table(xml: bytes, values: list[str | None], column_number: int) -> bytes:
    """Add the new column to an Excel table that ends directly before it and starts at the header row.

    Query and XML tables are returned unchanged, because their data source defines their columns.
    """
    table_range = TABLE_RANGE_REGEX.search(xml)
    if not table_range or parse_column_letters(table_range["last_column"]) != column_number - 1:
        return xml
    if re.search(rb"""tableType=["'](query|xml)""", xml):
        return xml
    first_row_number = int(table_range["first_row"])
    column_name = "".join(filter(None, values[first_row_number - 1 : first_row_number]))
    if not column_name[:1].isalpha():
        return xml
    column_ids = list(map(int, re.findall(rb"""tableColumn\s[^>]*?\bid=["'](\d+)""", xml)))
    xml = _extend_sortable_ranges(xml, column_number)
    xml = re.sub(rb"""(tableColumns\s+count=["'])\d+""", rb"\g<1>%d" % (len(column_ids) + 1), xml)
    replacement = rb'<\1tableColumn id="%d" name="%b"/>\g<0>' % (max(column_ids) + 1, column_name.encode())
    return re.sub(rb"</(\w+:|)tableColumns", replacement, xml)
