"""Dividing a log into segments by its columns, and the table of a policy over those segments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from coalition_gym.estimator.covariates import combine_codes
from coalition_gym.estimator.hierarchical_evidence import ColumnKind
from coalition_gym.numerics.compiled import FloatArray, IntArray
from coalition_gym.tables import AuctionLog, Labels

MAX_SEGMENTS = 10_000
_MAX_DISTINCT_NUMBERS, _INTERVAL_COUNT = 32, 10


class Segmentation(NamedTuple):
    """The segments of a log, in the order of its `segment.names`.

    Attributes:
        labels: for each column, every segment's label in it.
        contexts: every segment's context row for the hierarchical model.
        kinds: the kind of each entry of those rows.
    """

    labels: Mapping[str, Sequence[str]]
    contexts: FloatArray
    kinds: tuple[ColumnKind, ...]


def get_columns(log: AuctionLog, names: Sequence[str] | None = None) -> dict[str, Labels | np.ndarray]:
    """Return the covariates, context and segments of `log` by name; only `names` if they are given."""
    columns = {**log.covariates, **log.context}
    if log.segment is not None:
        columns.setdefault(log.columns.get("segment", "segment"), log.segment)
    if names is None:
        return columns
    if log.segment is not None and len(names) == 1:  # `read_log(by=...)` matches a name loosely.
        columns.setdefault(names[0], log.segment)
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"the log has no column {missing[0]!r}; read it with context_columns={missing!r}")
    return {name: columns[name] for name in names}


def divide_log(log: AuctionLog, by: Sequence[str]) -> tuple[AuctionLog, Segmentation]:
    """Return `log` with a `segment` for each combination of the columns `by`, or of its own segments."""
    if log.segment is not None and not by:
        by = [log.columns.get("segment", "segment")]
    if not by:
        raise ValueError("the log has no segments; name their column with by=")
    by_columns = get_columns(log, by)
    all_numbers = {name: find_continuous_values(column) for name, column in by_columns.items()}
    encoded: dict[str, tuple[Labels, ColumnKind]] = {
        name: (convert_to_labels(by_columns[name]), "category")
        if values is None
        else (_encode_deciles(values), "number")
        for name, values in all_numbers.items()
    }
    codes = np.zeros(len(log), np.int64)
    for labels, _ in encoded.values():
        codes = combine_codes(codes, labels.codes)
    if (count := codes.max(initial=0) + 1) > MAX_SEGMENTS:
        raise ValueError(f"by: there are {count:,} different values, but the maximum is {MAX_SEGMENTS:,}")
    rows = np.empty(count, np.int64)
    rows[codes] = np.arange(len(log))
    table = {
        name: [labels.names[code] for code in labels.codes[rows]] for name, (labels, _) in encoded.items()
    }
    contexts = np.column_stack([labels.codes[rows] for labels, _ in encoded.values()]).astype(np.float64)
    names = tuple(
        " / ".join(label.replace(" / ", " // ") if len(by) > 1 else label for label in row)
        for row in zip(*table.values(), strict=True)
    )
    columns = {**log.columns, "segment": " and ".join(by)} if log.columns else {}
    # The logging policy may vary within a decile, so its numbers remain a possible confounder.
    numbers = {name: values for name, values in all_numbers.items() if values is not None}
    log = replace(
        log,
        segment=Labels(codes.astype(np.int32), names),
        columns=columns,
        covariates={**log.covariates, **numbers},
        ignored=tuple(name for name in log.ignored if name not in by),
    )
    return log, Segmentation(table, contexts, tuple(kind for _, kind in encoded.values()))


def convert_to_labels(column: Labels | np.ndarray) -> Labels:
    """Return `column` as labels, with "" for a missing number."""
    if isinstance(column, Labels):
        return column
    values, codes = np.unique(column, return_inverse=True)
    names = values.astype(str).tolist()
    return Labels(
        codes.astype(np.int32), tuple("" if name == "nan" else name.removesuffix(".0") for name in names)
    )


def convert_to_numbers(column: Labels | np.ndarray) -> FloatArray | None:
    """Return `column` as numbers, with NaN where it is missing, or None if it holds other values."""
    if not isinstance(column, Labels):
        return column if column.dtype.kind == "f" else None
    try:
        return np.array([float(name or "nan") for name in column.names])[column.codes]
    except ValueError:
        return None


def find_continuous_values(column: Labels | np.ndarray) -> FloatArray | None:
    """Return `column` as numbers if it has many fractional ones, and otherwise None."""
    numbers = convert_to_numbers(column)
    if numbers is None or len(np.unique(numbers[:100_000])) <= _MAX_DISTINCT_NUMBERS:
        return None
    return numbers if (numbers % 1 > 0).any() else None


def _encode_deciles(numbers: FloatArray) -> Labels:
    quantiles = np.nanquantile(numbers, np.arange(1, _INTERVAL_COUNT) / _INTERVAL_COUNT)
    edges = sorted({float(f"{edge:.4g}") for edge in quantiles})
    codes = np.where(
        np.isnan(numbers), len(edges) + 1, np.searchsorted(np.array(edges, numbers.dtype), numbers)
    )
    names = [f"({low:g}, {high:g}]" for low, high in pairwise([-np.inf, *edges, np.inf])]
    return Labels(codes.astype(np.int32), (*names, ""))


def assign_folds(log: AuctionLog, cluster_column: str | None, fold_count: int) -> IntArray:
    """Return a random fold for each row of `log`, which is constant within `cluster_column`."""
    column = get_columns(log).get(cluster_column or "")
    ids = np.arange(len(log)) if column is None else convert_to_labels(column).codes
    return np.random.default_rng(0).integers(fold_count, size=ids.max() + 1)[ids]
