"""The configuration that `serve` passes to each worker process."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from adbandit.catalog.ads_file import AdsFile
from adbandit.domain.limits import MAX_CLOCK_SKEW_S
from adbandit.storage.credentials import StoreCredentials
from adbandit.storage.log_budget import DEFAULT_LOG_BUDGET_BYTES

OptionalSecret = Annotated[str | None, Field(repr=False)]


class ApiKeys(BaseSettings):
    """Read from the environment only, because flags are visible in the process list."""

    model_config = SettingsConfigDict(
        env_prefix="ADBANDIT_", env_ignore_empty=True, str_strip_whitespace=True
    )
    admin_key: OptionalSecret = None  # if unset, the key in the store applies
    read_key: OptionalSecret = None
    serving_key: OptionalSecret = None


def _read_country_header() -> bytes | None:
    return os.environ.get("ADBANDIT_COUNTRY_HEADER", "").strip().lower().encode() or None


@dataclass(frozen=True)
class Config:
    redis: str = field(repr=False)
    # Passed in, so that a replacement worker can start while Redis is down.
    credentials: StoreCredentials = field(repr=False)
    keys: ApiKeys = field(default_factory=ApiKeys)
    public_url: str | None = None
    open: bool = False  # whether public requests are served without a key
    country_header: bytes | None = field(default_factory=_read_country_header)  # in lower case
    log_mb: float = DEFAULT_LOG_BUDGET_BYTES / 2**20
    max_clock_skew_s: float = MAX_CLOCK_SKEW_S
    ads: AdsFile = field(default_factory=dict)  # applied again if Redis restarts empty
    ads_file_name: str | None = None
    policy_files: list[Path] = field(default_factory=list)
    demo: bool = False
    metrics_directory: Path | None = None  # shared by the workers of one machine
