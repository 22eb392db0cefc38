"""Loads pages of the decision log into the DuckDB tables `decisions` and `events`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson
from duckdb import DuckDBPyConnection
from numpy.typing import NDArray

from adbandit.domain.context import list_values
from adbandit.domain.decision_id import DecisionIdSigner
from adbandit.domain.records import compute_ad_id_checksum
from adbandit.offline.export.eligible_cells import BlobStore
from adbandit.offline.io.context_format import VALUE_SEPARATOR
from adbandit.serving.features import FeatureEncoder
from adbandit.storage.decision_log import LogPage
from adbandit.storage.log_decoder import DECISION, TYPED_EVENT, build_id_fields

MAX_BUFFERED_ROWS = 8192
_BLOB_OFFSETS = np.dtype([("numbers_offset", "i8"), ("mask_offset", "i8")])


class LogStager:
    """Buffers rows, because one INSERT costs as much as thousands of rows."""

    def __init__(
        self,
        db: DuckDBPyConnection,
        blobs: BlobStore,
        placement: str,
        signer: DecisionIdSigner,
        time_range: tuple[float, float],
    ) -> None:
        self.features: dict[str, None] = {}  # an ordered set
        self._db, self._blobs, self._signer, self._time_range = db, blobs, signer, time_range
        self._placement = placement.encode()
        self._feature_encoder = FeatureEncoder([])
        self._clear_buffers()
        self.flush_rows()  # creates the tables

    def add_page(self, page: LogPage, ad_ids: Mapping[int, str]) -> None:
        start, stop = self._time_range
        times = page.decisions["time"]
        rows = np.flatnonzero((times >= start) & (times < stop))
        decisions = page.decisions[rows]
        set_indices, inverse = np.unique(decisions["eligible_set"], return_inverse=True)
        offsets = [
            tuple(map(self._blobs.append_blob, page.eligible_sets[index]))
            for index in set_indices.tolist()
        ]
        self._decisions.append(decisions)
        self._blob_offsets.append(np.array(offsets, _BLOB_OFFSETS)[inverse])
        self._events.append(page.events)

        tokens, contexts = self._encode_features(page)
        numbers = decisions["billing_number"].tolist()
        checksums = {number: compute_ad_id_checksum(ad_ids[number]) for number in set(numbers)}
        for row, number, decision in zip(rows.tolist(), numbers, decisions.tolist(), strict=True):
            decision_id = b""  # a version 1 entry lacks some fields of the id
            if decision[0] > 1:
                fields, visitor_tag = build_id_fields(decision, checksums[number])
                decision_id = self._signer.sign(self._placement, fields, visitor_tag + tokens[row])
            self._decision_ids.append(decision_id)
            self._contexts.append(contexts[row])
        self._buffered_row_count += len(decisions) + len(page.events)
        if self._buffered_row_count >= MAX_BUFFERED_ROWS:
            self.flush_rows()

    def discard_decisions(self) -> None:
        self._clear_buffers()
        self._db.execute("DELETE FROM decisions")

    def flush_rows(self) -> None:
        decision_columns = _split_fields(self._decisions) | _split_fields(self._blob_offsets)
        texts = {"decision_id": self._decision_ids, "context": self._contexts}
        self._append_rows("decisions", decision_columns, texts)
        self._append_rows("events", _split_fields(self._events), {})
        self._clear_buffers()

    def _clear_buffers(self) -> None:
        self._decisions = [np.empty(0, DECISION)]
        self._blob_offsets = [np.empty(0, _BLOB_OFFSETS)]
        self._events = [np.empty(0, TYPED_EVENT)]
        self._decision_ids: list[bytes] = []
        self._contexts: list[bytes] = []
        self._buffered_row_count = 0

    def _encode_features(self, page: LogPage) -> tuple[list[bytes], list[bytes]]:
        """Return each decision's feature tokens, and its context as a JSON object."""
        tokens, contexts = [b""] * len(page.decisions), [b"{}"] * len(page.decisions)
        for first, features, rows in page.feature_tables:
            if features != self._feature_encoder.features:
                self._feature_encoder = FeatureEncoder(features)
                self.features |= dict.fromkeys(features)
            tokens[first : first + len(rows)] = self._feature_encoder.encode_rows(rows)
            for index, row in enumerate(rows, first):
                cells = (VALUE_SEPARATOR.join(list_values(value)) for value in row)
                contexts[index] = orjson.dumps(dict(zip(features, cells, strict=True)))
        return tokens, contexts

    def _append_rows(
        self, table: str, arrays: dict[str, NDArray[Any]], texts: dict[str, list[bytes]]
    ) -> None:
        # DuckDB converts one long string much faster than a list of strings.
        lines = [b"\n".join(column).decode() for column in texts.values()]
        joins = "".join(f" POSITIONAL JOIN {build_lines_sql(name)}" for name in texts)
        row_count = len(next(iter(arrays.values())))
        self._db.register("arrays", arrays)
        self._db.execute(
            f"CREATE TABLE IF NOT EXISTS {table} AS FROM arrays {joins} LIMIT 0", lines
        )
        if row_count:
            self._db.execute(f"INSERT INTO {table} FROM arrays {joins}", lines)


def build_lines_sql(column: str) -> str:
    """A subquery with one row for each line of a parameter."""
    return f"(SELECT unnest(string_split(?, chr(10))) AS {column})"


def _split_fields(parts: Iterable[NDArray[np.void]]) -> dict[str, NDArray[Any]]:
    records = np.concatenate(list(parts))
    return {name: records[name].copy() for name in records.dtype.names or ()}
