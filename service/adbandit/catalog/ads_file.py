"""Parses an ads file: a TOML document with `[placements.NAME]` and `[campaigns.ID]` tables."""

import tomllib
from pathlib import Path

from adbandit.catalog.patches import Patch
from adbandit.domain.validation import validate_id
from adbandit.errors import InvalidInputError
from adbandit.formatting import format_count
from adbandit.storage.campaigns import CAMPAIGN_TAG_PREFIX

type AdsFile = dict[str, Patch]  # by placement name, or by `campaign:ID`


KEEP_SETTINGS = "*"  # a table with this key keeps the settings that it omits
NAME_PREFIXES = {"placements": "", "campaigns": CAMPAIGN_TAG_PREFIX}
EXPECTED_TABLES = "[placements.NAME] or [campaigns.ID]"


def read_ads_file(path: Path) -> AdsFile:
    """Check the document's structure only. Settings are validated when they are applied."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}") from None
    if unknown_names := [name for name in document if name not in NAME_PREFIXES]:
        unknown_fields = ", ".join(f'unknown field "{name}"' for name in unknown_names)
        raise InvalidInputError(f"{path}: {unknown_fields}; settings go under {EXPECTED_TABLES}")
    if not document or not all(
        isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())
        for tables in document.values()
    ):
        raise InvalidInputError(f"{path} should have tables named {EXPECTED_TABLES}")
    for name in document.get("placements", ()):
        if name.startswith(CAMPAIGN_TAG_PREFIX):  # would be mistaken for a campaign
            validate_id(name, "placement")
    return {
        NAME_PREFIXES[section] + name: table
        for section, tables in document.items()
        for name, table in tables.items()
    }


def raise_file_errors(messages: list[str]) -> None:
    if messages:
        heading = f"the ads file has {format_count(len(messages), 'error')}:"
        raise InvalidInputError("\n  ".join([heading, *messages]))
