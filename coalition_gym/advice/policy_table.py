"""Reading the table of a policy, as `SegmentAdvice.save_policy` writes it, and applying it to a log."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coalition_gym.advice.segmentation import convert_to_labels, convert_to_numbers, get_columns
from coalition_gym.estimator.covariates import combine_codes
from coalition_gym.numerics.compiled import IntArray
from coalition_gym.tables import AuctionLog, Labels
from coalition_gym.tables.columns import Column
from coalition_gym.tables.errors import TableError
from coalition_gym.tables.formats import open_table
from coalition_gym.tables.labels import normalize_label

_INTERVAL = re.compile(r"\((-inf|[-+.\de]+), (inf|[-+.\de]+)\]")
_POSITIVE_INTEGER = re.compile(r"0*([1-9]\d{0,8})([.,]0{1,2})?")
_SIZE = Column("size", "count", "size")


class PolicyTable(NamedTuple):
    """A size for each combination of labels in the log's `columns`. A label "(low, high]" is an interval."""

    columns: tuple[str, ...]
    sizes: dict[tuple[str, ...], int]


def read_policy_table(path: str | os.PathLike[str]) -> PolicyTable:
    """Read the file `path`, in any format of a log: columns of a log, then "size", and then any others."""
    sizes = dict[tuple[str, ...], int]()
    with open_table(Path(path), [_SIZE], None) as table:
        header = [*map(normalize_label, table.header)]
        size_positions = _SIZE.find_matches(header, [0])
        if not size_positions:
            raise ValueError(f"the header must name columns of the log and then 'size', not {header!r:.80}")
        # A column without a name is a DataFrame's index.
        positions = [i for i in range(size_positions[0] + 1) if header[i]]
        names = [header[i] for i in positions]
        rows = [[*map(normalize_label, row)] for row in zip(*table.fetch_cells(positions, ""), strict=True)]
        for number, row in zip(table.get_row_numbers(len(rows)), rows, strict=True):
            if not any(row) or row == names:
                continue
            location, labels = f"{table.location_prefix} {number}", tuple(row[:-1])
            if not (match := _POSITIVE_INTEGER.fullmatch(row[-1])):
                raise TableError(f"{location}: size must be a positive integer, not {row[-1]!r:.40}")
            if sizes.setdefault(labels, int(match[1])) != int(match[1]):
                raise TableError(f"{location}: an earlier row gives {row[:-1]!r} another size")
    return PolicyTable(tuple(names[:-1]), sizes)


def apply_policy_table(table: PolicyTable, log: AuctionLog) -> IntArray:
    """Return the size in `table` of each entry of `log`, or raise a `ValueError` if one has none."""
    codes, all_labels = np.zeros(len(log), np.int64), []
    for index, column in enumerate(get_columns(log, table.columns).values()):
        matches = [
            match for name in {key[index] for key in table.sizes} if (match := _INTERVAL.fullmatch(name))
        ]
        if matches and (numbers := convert_to_numbers(column)) is not None:
            column = Labels(
                np.isnan(numbers).astype(np.int32),
                ("outside every interval", "", *(match[0] for match in matches)),
            )
            for code, match in enumerate(matches, 2):
                column.codes[(numbers > float(match[1])) & (numbers <= float(match[2]))] = code
        all_labels.append(labels := convert_to_labels(column))
        codes = combine_codes(codes, labels.codes)
    sizes = []
    for row in np.unique(codes, return_index=True)[1]:
        if (key := tuple(labels.names[labels.codes[row]] for labels in all_labels)) not in table.sizes:
            raise ValueError(
                f"{log.place(row)}: the policy has no size for {dict(zip(table.columns, key, strict=True))}"
            )
        sizes.append(table.sizes[key])
    return np.array(sizes)[codes]
