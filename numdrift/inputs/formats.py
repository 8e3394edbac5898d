"""A file's format, by its name and by its first bytes."""

from __future__ import annotations

import enum
import re
from pathlib import Path

from numdrift.records.errors import InputError

SUFFIXES = {rb"PAR1[\0\x15]": ".parquet", rb"\x93NUMPY": ".npy", rb'.{4}\0{4}\{"': ".safetensors"}
GZIP = rb"\x1f\x8b"
EXPORT = "Save it as JSON Lines or Parquet"
FOREIGN = {
    GZIP: "is compressed with gzip. Unpack it with `gunzip`",
    rb"BZh[1-9]1AY&SY": "is compressed with bzip2. Unpack it with `bunzip2`",
    rb"\xfd7zXZ\0": "is compressed with xz. Unpack it with `unxz`",
    rb"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with `unzstd`",
    rb"\x04\x22\x4d\x18": "is compressed with LZ4. Unpack it with `unlz4`",
    rb"PK\x03\x04": "is a zip archive, as workbooks and PyTorch's files also are. Unpack it, or save it as JSON Lines"
    " or Parquet",
    rb"ARROW1\0\0|\xff{4}": f"is an Arrow or Feather file. {EXPORT}",
    rb"\x89HDF": f"is an HDF5 file. {EXPORT}",
    rb"\x80[\x04\x05]\x95": f"is a pickle, and opening one can run code. {EXPORT}",
}


class Format(enum.Enum):
    """Each with its suffixes."""

    JSON = (".json", ".jsonl", ".ndjson")
    PARQUET = (".parquet", ".pq")
    WORKBOOK = (".xlsx", ".xlsm")
    DELIMITED = (".csv", ".tsv", ".tab")
    NUMPY = (".npy", ".npz")
    SAFETENSORS = (".safetensors",)
    PICKLE = (".pkl", ".pickle", ".pt", ".pth", ".bin")
    DOCUMENT = (".xls", ".ods", ".numbers", ".docx", ".pdf")  # of an office program, and never read
    LINES = ()  # any other

    @classmethod
    def of(cls, path: Path) -> Format:
        return next((known for known in cls if path.suffix.lower() in known.value), cls.LINES)

    @property
    def is_table(self) -> bool:
        return self in (Format.JSON, Format.PARQUET, Format.WORKBOOK, Format.DELIMITED)

    @property
    def is_array(self) -> bool:
        return self in (Format.NUMPY, Format.SAFETENSORS)


def _matching(path: Path, signatures: dict[bytes, str]) -> str:
    with path.open("rb") as file:
        start = file.read(16)
    return next((meaning for pattern, meaning in signatures.items() if re.match(pattern, start, re.DOTALL)), "")


def suffix_by_content(path: Path) -> str:
    """That of a binary format which numdrift reads; otherwise empty."""
    return _matching(path, SUFFIXES)


def is_gzipped(path: Path) -> bool:
    return bool(_matching(path, {GZIP: "gzip"}))


def refuse_other_formats(path: Path) -> None:
    """For a file whose name suggests text, or no format at all."""
    if problem := _matching(path, FOREIGN):
        raise InputError(f"{path} {problem}.")
    if (suffix := suffix_by_content(path)) and suffix != path.suffix.lower():
        raise InputError(f"{path} is a {suffix} file by its content. Give it that extension.")
