"""A population: visitor types with their shares, their features and a true CTR for each ad."""

import csv
import gzip
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from adbandit.domain.array_types import FloatArray
from adbandit.errors import InvalidInputError
from adbandit.policies.vocabulary import Context

SHARE_COLUMN = "share"
CTR_PREFIX = "ctr_"


@dataclass(frozen=True, eq=False)
class Population:
    features: list[str]
    contexts: Sequence[Context]  # one for each visitor type
    shares: FloatArray  # they sum to 1
    ctr: FloatArray  # (visitor types, ads)

    @classmethod
    def from_file(cls, path: Path | str) -> Self:
        """Read a CSV file, gzipped if its name ends in `.gz`."""
        open_file = gzip.open if str(path).endswith(".gz") else open
        try:
            with open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
                return cls._from_rows([row for row in csv.reader(file) if row])
        except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
            raise InvalidInputError(f"population {path}: {error}") from None

    @classmethod
    def _from_rows(cls, rows: list[list[str]]) -> Self:
        if len(rows) < 2:
            raise ValueError("needs a header and at least one row")
        header, *rows = rows
        header = [name.strip().lower() for name in header]
        if len(set(header)) < len(header):
            raise ValueError("the header repeats a column name")
        for number, row in enumerate(rows, 1):
            if len(row) != len(header):
                raise ValueError(
                    f"row {number} has {len(row)} fields; the header has {len(header)}"
                )
        columns = dict(zip(header, zip(*rows, strict=True), strict=True))

        ad_count = max(1, sum(name.startswith(CTR_PREFIX) for name in header))
        ctr = [_pop_numbers(columns, f"{CTR_PREFIX}{ad}", maximum=1) for ad in range(ad_count)]
        shares = _pop_numbers(columns, SHARE_COLUMN, maximum=1e12)
        if not shares.any():
            raise ValueError(f"every {SHARE_COLUMN} is 0")
        contexts = [
            {
                feature: values
                for feature in columns
                if (values := _split_values(columns[feature][row]))
            }
            for row in range(len(rows))
        ]
        return cls(list(columns), contexts, shares / shares.sum(), np.transpose(ctr))

    def compute_mean_ctr(self) -> FloatArray:
        """Return each ad's CTR over all visitors."""
        mean_ctr: FloatArray = np.minimum(self.shares @ self.ctr, 1)
        return mean_ctr

    def compute_relative_ctr(self, ad_count: int) -> FloatArray:
        """Return CTR ÷ the ad's mean CTR, which is 1 for the ads that a scenario's changes add."""
        mean_ctr = self.compute_mean_ctr()
        relative = np.divide(self.ctr, mean_ctr, out=np.ones_like(self.ctr), where=mean_ctr > 0)
        return np.pad(relative, ((0, 0), (0, ad_count - len(mean_ctr))), constant_values=1)


def _pop_numbers(columns: dict[str, tuple[str, ...]], name: str, maximum: float) -> FloatArray:
    if name not in columns:
        raise ValueError(f"column {name} is missing")
    try:
        numbers = np.array(columns.pop(name), np.float64)
    except ValueError as error:
        raise ValueError(f"column {name}: {error}") from None
    if len(invalid := np.flatnonzero(~((numbers >= 0) & (numbers <= maximum)))):
        row = invalid[0]
        raise ValueError(f"{name} in row {row + 1} is {numbers[row]:g}; use 0 to {maximum:g}")
    return numbers


def _split_values(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.lower().split(",")))))
