"""Concatenation of tables into arrays, and translation of row errors into file locations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from coalition_gym.tables.columns import Column
from coalition_gym.tables.errors import RowError, TableError
from coalition_gym.tables.formats import open_table
from coalition_gym.tables.labels import (
    CONTEXT_PREFIX,
    COVARIATE_PREFIX,
    Labels,
    Omission,
    Origins,
    RoleArrays,
    Selector,
)
from coalition_gym.tables.sources import Source, format_source_name, resolve_source
from coalition_gym.tables.table import Table, TableData
from coalition_gym.tables.units import resolve_unit

_CURRENCIES = ("currency", "price_currency")
_OVERLAP_LENGTH = 30
"""The number of consecutive equal bids that shows two files to overlap."""


@dataclass
class RowArrays:
    """The columns read from one or more tables, with their `names` by role and the `ignored` column names."""

    arrays: RoleArrays
    """By role. A number is NaN if its cell has no digit, and infinite if it is unreadable."""
    origins: Origins
    names: dict[str, str]
    ignored: list[str]
    omitted: list[Omission]
    skipped: int = 0
    units: dict[str, set[str]] = field(default_factory=dict)
    """The units stated by the column of each role."""

    def select_rows(self, entries: Selector) -> None:
        """Keep only the rows that `entries` selects."""
        self.origins = self.origins[entries]
        for role in self.arrays:
            self.arrays[role] = self.arrays[role][entries]

    def ignore_role(self, role: str) -> None:
        """Drop the column of `role`, if any, and add its name to `ignored`."""
        self.arrays.pop(role, None)
        if role in self.names:
            self.ignored.append(self.names.pop(role))

    def resolve_unit(self, *, all_stated: bool = False) -> str:
        """Return the unit that all amounts share, or "". If `all_stated`, all or none must state a scale."""
        return resolve_unit({repr(self.names[role]): units for role, units in self.units.items()}, all_stated)


@contextmanager
def read_rows(
    source: Source,
    columns: Sequence[Column],
    read_table: Callable[[Table], TableData],
    decimal: str | None,
) -> Iterator[RowArrays]:
    """Yield the concatenated results of `read_table` on each table of `source`.

    `columns` and the `decimal` mark locate each header. A `ValueError` in the block becomes a `TableError`
    that names the file and, for a `RowError`, the row and the cell.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    omitted: list[Omission] = []
    parts = resolve_source(source, omitted)
    tables, data, names_by_fingerprint = [], [], dict[bytes, str]()
    for part in parts:
        with open_table(part, columns, decimal) as table:
            tables.append(table)
            data.append(read_table(table))
            omitted += table.omitted
            if not len(data[-1].row_numbers):
                omitted.append(Omission(table.name, "it has no rows of data"))
            fingerprint = _compute_fingerprint(table, data[-1].arrays) if len(parts) > 1 else b""
            if (
                fingerprint
                and (original := names_by_fingerprint.setdefault(fingerprint, table.name)) != table.name
            ):
                raise ValueError(f"it repeats rows of {original}, which would be read twice; remove one")
    if len(parts) > 1 and all("bid" in table_data.arrays for table_data in data):
        _check_overlaps(tables, [table_data.arrays["bid"] for table_data in data])
    try:
        rows = _concatenate_tables(tables, data, omitted)
        yield rows
    except RowError as error:
        file, number = rows.origins.starts.codes[error.index], rows.origins.numbers[error.index]
        part, table = parts[file], tables[file]
        if isinstance(part, Path) and not part.is_file():  # a pipe cannot be read again
            raise TableError(f"{rows.origins.format_location(error.index)}: {error.rule}") from None
        with open_table(part, columns, decimal) as reopened_table:
            raise table.make_table_error(error, number, reopened_table.fetch_row_cells(number)) from None
    except ValueError as error:
        suffix = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        raise TableError(f"{format_source_name(parts[0])}{suffix}: {error}") from None


def _compute_fingerprint(table: Table, arrays: RoleArrays) -> bytes:
    """Return the first 100 rows with a positive amount, which a copy or an extension of `table` shares."""
    rows = np.flatnonzero(next(arrays[role] for role in ("value", "bid", "gain") if role in arrays) > 0)[:100]
    cells = [arrays[role][rows].tolist() for role in sorted(arrays) if isinstance(arrays[role], np.ndarray)]
    labels = [i for role, i in table.positions.items() if isinstance(arrays.get(role), Labels)]
    other_cells = sorted(table.head[i][:100] for i in [*table.unused_positions, *labels])
    return sha256(repr([rows, cells, other_cells]).encode()).digest() if len(rows) else b""


def _check_overlaps(tables: list[Table], bids: list[np.ndarray]) -> None:
    """Raise `TableError` if the first positive `bids` of one of `tables` occur later in another."""
    heads = {}
    for table, column in zip(tables, bids, strict=True):
        head = column[column > 0][:_OVERLAP_LENGTH]
        if len(np.unique(head)) > _OVERLAP_LENGTH / 2:  # A few distinct values can repeat by chance.
            heads[tuple(head.tolist())] = table
    for table, column in zip(tables, bids, strict=True):
        column = column[column > 0]
        starts = np.arange(1, len(column) - _OVERLAP_LENGTH + 1)
        for offset in range(4):
            starts = starts[np.isin(column[starts + offset], [head[offset] for head in heads])]
        for start in starts:
            other = heads.get(tuple(column[start : start + _OVERLAP_LENGTH].tolist()), table)
            if other is not table and other is not heads.get(tuple(column[:_OVERLAP_LENGTH].tolist())):
                raise TableError(
                    f"{other.name}: it repeats rows of {table.name}, which would be read twice; remove them"
                )


def _concatenate_tables(tables: list[Table], data: list[TableData], omitted: list[Omission]) -> RowArrays:
    """Concatenate the `data` of `tables`. `data` is cleared, to save memory."""
    lengths = [len(table_data.row_numbers) for table_data in data]
    file_indices = np.repeat(np.arange(len(tables), dtype=np.int32), lengths)
    numbers = _concatenate_arrays([table_data.row_numbers for table_data in data])
    origins = Origins(Labels(file_indices, tuple(table.location_prefix for table in tables)), numbers)
    arrays_by_table = {
        table: table_data.arrays
        for table, table_data in zip(tables, data, strict=True)
        if len(table_data.row_numbers)
    }
    data.clear()
    if not arrays_by_table:
        raise ValueError("there are no rows of data")
    names = {
        role: table.get_column_name(i)
        for table in reversed(arrays_by_table)
        for role, i in table.positions.items()
    }
    unused = dict.fromkeys(
        table.get_column_name(i)
        for table in arrays_by_table
        for i in table.unused_positions
        if table.header[i]
    )
    rows = RowArrays({}, origins, names, list(unused), omitted)
    for role in dict.fromkeys(role for arrays in arrays_by_table.values() for role in arrays):
        example = next(arrays[role] for arrays in arrays_by_table.values() if role in arrays)
        for table, arrays in arrays_by_table.items():
            if role in arrays:
                continue
            if not role.startswith(("price", "gain", "time", "currency", CONTEXT_PREFIX, COVARIATE_PREFIX)):
                raise ValueError(f"{table.name} has no column for the {role}, which other files have")
            arrays[role] = _make_missing_column(example, lengths[tables.index(table)])
        del example
        column = _concatenate_arrays([arrays.pop(role) for arrays in arrays_by_table.values()])
        rows.arrays[role] = (
            column.normalize_names() if isinstance(column, Labels) and role != "sent" else column
        )
    _collect_units(rows, list(arrays_by_table))
    return rows


def _make_missing_column(example: Any, length: int) -> Any:
    """Return `length` missing values of the type of the column `example`."""
    if isinstance(example, Labels):
        return Labels(np.zeros(length, np.int32), ("",))
    return np.full(length, 0 if example.dtype.kind == "u" else None, example.dtype)


def _concatenate_arrays(arrays: list[Any]) -> Any:
    if isinstance(arrays[0], Labels):
        return Labels.concatenate(arrays)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _collect_units(rows: RowArrays, tables: list[Table]) -> None:
    for role in dict.fromkeys(role for table in tables for role in table.units):
        by_file = {
            f"the {role} of {table.name}": table.units[role] for table in tables if role in table.units
        }
        resolve_unit(by_file, all_stated=True)
        rows.units[role] = set().union(*by_file.values())
    for role in rows.arrays.keys() & _CURRENCIES:
        rows.units[role] = {name.upper() for name in rows.arrays.pop(role).names if name}
    rows.resolve_unit()
