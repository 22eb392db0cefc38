"""Structured logging: one JSON object per line, on standard error.

Pass further fields as `extra={"log_fields": {...}}`. Never log a key, a user id or a query.
"""

import json
import logging
from datetime import UTC, datetime


class JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage().strip(),
            **getattr(record, "log_fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLinesFormatter())
    for name in ("adbandit", "uvicorn", "asyncio"):
        logging.getLogger(name).handlers = [handler]
    logging.getLogger("adbandit").setLevel(logging.INFO)
