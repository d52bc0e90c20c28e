"""Detection of the encoding, the separator and the column count of delimited text."""

import codecs
import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice

import chardet

from xpmeans.tables._parsing.cell_formats import detect_format

# With more candidates, such as cp1250, Western files with few accented letters are misdetected.
CANDIDATE_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-32",
    "cp1251",
    "cp1252",
    "cp1254",
    "cp932",
    "cp949",
    "gb18030",
)
ENCODING_SAMPLE_BLOCK_BYTES = 2**16
MAX_ENCODING_SAMPLE_BLOCKS = 4
# The second and fourth bytes of a four-byte GB18030 character are digits.
NON_ASCII_WORD_REGEX = re.compile(rb"(?<![A-Za-z])[A-Za-z]*+(?=[\x80-\xff])(?:(?:[\x81-\xfe][0-9]){2}|[@-\xff])+")
BIG_ENDIAN_MARKS = codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
QUOTED_CONTENT_PATTERN = r'(?:[^"]++|"")*+'
CANDIDATE_SEPARATORS = "\t;|,"  # a tie goes to the first, which is the least likely to occur inside a cell
SEPARATOR_REGEX = re.compile(f"[{CANDIDATE_SEPARATORS}]")
SPACE_SEPARATOR_SCORE = 0.01  # low, so that the space is only a fallback
MAX_HEAD_RECORDS = 200
MAX_SCORED_CELLS = 1000
MIN_HEAD_LINES = 12
MIN_HEAD_BYTES = 2**16
MAX_HEAD_BYTES = 2**21


def transcode_to_utf8(source_name: str, content: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Return `content` as UTF-8, including any byte order mark, and the codec that restores the original bytes.

    If `encoding` is None, it is detected.
    """
    if encoding is None:
        sample = _sample_non_ascii_words(content)
        detection = chardet.detect(sample, include_encodings=CANDIDATE_ENCODINGS, compat_names=False)
        encoding = detection["encoding"] or "utf-8"  # None for binary content
        # Cyrillic words have consecutive non-ASCII letters. Isolated bytes are Western symbols, such as £ and ³.
        if encoding == "cp1251" and not re.search(rb"[\xc0-\xff]{2}", sample):
            encoding = "cp1252"
    try:
        # The codecs that consume a byte order mark would write it back in the native byte order.
        codec = codecs.lookup(encoding).name.removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-be" if content.startswith(BIG_ENDIAN_MARKS) else "-le"
        return content if codec == "utf-8" and content.isascii() else content.decode(codec).encode(), codec
    except (LookupError, UnicodeError) as error:
        raise ValueError(
            f"{source_name} cannot be read with the encoding {encoding!r} ({error}); "
            "set encoding (--encoding) to that of the file."
        ) from error


def _sample_non_ascii_words(content: bytes) -> bytes:
    """Return the first distinct words of `content` that have a non-ASCII byte, one on each line.

    chardet's models are trained on prose, and misjudge the digits, separators and repeated values of a table.
    """
    if content.startswith((codecs.BOM_UTF16_LE, *BIG_ENDIAN_MARKS)):  # splitting would misalign the code units
        return content
    stream = io.BytesIO(content)
    blocks = iter(lambda: stream.read(ENCODING_SAMPLE_BLOCK_BYTES) + stream.readline(MAX_HEAD_BYTES), b"")
    sample = b"".join(islice((block for block in blocks if not block.isascii()), MAX_ENCODING_SAMPLE_BLOCKS))
    return b"\n".join(dict.fromkeys(NON_ASCII_WORD_REGEX.findall(sample)))


def decode_head(text: bytes) -> str:
    """Decode the first lines of `text`: at least `MIN_HEAD_LINES` and `MIN_HEAD_BYTES`, up to `MAX_HEAD_BYTES`."""
    stop = 0
    for _ in range(MIN_HEAD_LINES):
        stop = text.find(b"\n", stop, MAX_HEAD_BYTES) + 1 or MAX_HEAD_BYTES
    stop = text.find(b"\n", max(stop - 1, MIN_HEAD_BYTES), MAX_HEAD_BYTES) + 1 or MAX_HEAD_BYTES
    return text[:stop].decode(errors="ignore")


def detect_separator(head: str) -> str:
    """Return the separator that splits the lines of `head` into equally many cells that contain no other separator."""
    if declaration := re.match(r'"?sep=(.)"?\r?\n', head):
        return declaration[1]
    tokens = head.split(maxsplit=MAX_HEAD_RECORDS)[:MAX_HEAD_RECORDS]
    if len(tokens) > 2 and _is_single_numeric_column(tokens):
        return ";"
    scores = {separator: _score_separator(head, separator) for separator in CANDIDATE_SEPARATORS if separator in head}
    if max(scores.values(), default=0) < SPACE_SEPARATOR_SCORE:
        scores[" "] = _score_separator(head.replace(" \n", "\n").replace(" \r", "\r"), " ")
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def detect_column_count(head: str, separator: str) -> int:
    """Return the most frequent number of cells per record in `head`."""
    return _get_modal_cell_count(_parse_head_records(head, separator))


def _score_separator(head: str, separator: str) -> float:
    """Score how consistently `separator` splits `head`. Higher is better, and 0 rules it out."""
    records = _parse_head_records(head, separator)
    n_columns = _get_modal_cell_count(records)
    regular_records = [record for record in records if len(record) == n_columns]
    cells = [cell for record in regular_records[-1 - MAX_SCORED_CELLS // n_columns :] for cell in record]
    unsplit_cells = [cell for cell in filter(SEPARATOR_REGEX.search, cells) if not _is_number_or_date(cell)]
    if separator == " ":  # spaces also separate words, so most cells must be numbers or dates
        is_plausible = n_columns > 1 and not unsplit_cells and 2 * sum(map(_is_number_or_date, cells)) > len(cells)
        return SPACE_SEPARATOR_SCORE * is_plausible
    return (n_columns > 1) * len(regular_records) / len(records) * (1.05 - len(unsplit_cells) / len(cells))


def _parse_head_records(head: str, separator: str) -> list[list[str]]:
    """Return the first `MAX_HEAD_RECORDS` non-blank records, or one record with an empty cell if there are none."""
    if len(head) > csv.field_size_limit():  # a process-wide setting, so long cells are replaced instead
        head = re.sub(f'"{QUOTED_CONTENT_PATTERN}"?', lambda cell: cell[0] if len(cell[0]) < 1000 else "text", head)
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
    nonblank_records = (record for record in reader if len(record) > 1 or "".join(record).strip())
    records = list[list[str]]()
    with suppress(csv.Error):  # a cell exceeds the field size limit, which is no evidence about the separator
        records.extend(islice(nonblank_records, MAX_HEAD_RECORDS))
    return records or [[""]]


def _get_modal_cell_count(records: list[list[str]]) -> int:
    """Return the most frequent record length, and the larger in a tie. The first third may be titles and is ignored."""
    frequencies = Counter(map(len, records[len(records) // 3 :]))
    return max(frequencies, key=lambda cell_count: (frequencies[cell_count], cell_count))


def _is_number_or_date(cell: str) -> bool:
    """Return whether `cell` is formatted as a number or a date."""
    return detect_format(cell).kind in ("number", "date")


def _is_single_numeric_column(lines: list[str]) -> bool:
    """Return whether `lines` are a column name followed by numbers.

    Split at commas, numbers such as 2,5 would be misread as two columns below a title.
    """
    has_name = not SEPARATOR_REGEX.search(lines[0]) and detect_format(lines[0]).kind == "text"
    return has_name and all(detect_format(line).kind in ("number", "missing") for line in lines[1:])
