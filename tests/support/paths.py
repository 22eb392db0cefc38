"""Repository paths, and the code blocks of the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    """Return the fenced `language` blocks of `page`, a path relative to the repository root."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
