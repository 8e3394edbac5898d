"""CSV, TSV, Excel, Parquet and JSON records as one kind of table."""

from __future__ import annotations

from numdrift.inputs.formats import Format
from numdrift.inputs.limits import TEXT_GB, VECTOR_GB, check_bytes
from numdrift.inputs.source import Source
from numdrift.inputs.tables.delimited import read_delimited
from numdrift.inputs.tables.json_records import read_json_table
from numdrift.inputs.tables.table import Names, Table
from numdrift.records.errors import InputError


def read_table(source: Source, names: Names, gigabytes: int = TEXT_GB) -> Table:
    # In Parquet only the columns that are read count.
    check_bytes(source.path, VECTOR_GB if source.format is Format.PARQUET else gigabytes)
    table: Table
    if source.format is Format.JSON:
        table = read_json_table(source, names)
    elif source.format is Format.PARQUET:
        from numdrift.inputs.tables.parquet import ParquetTable  # pyarrow and openpyxl are slow to import

        table = ParquetTable(source.path, gigabytes)
    elif source.format is Format.WORKBOOK:
        from numdrift.inputs.tables.workbook import read_workbook

        table = read_workbook(source, names)
    else:
        table = read_delimited(source, names)
    if table.is_empty:
        raise InputError(f"{source.path} holds no rows. Add some, or check that it is the right file.")
    return table
