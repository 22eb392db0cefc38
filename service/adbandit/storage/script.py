"""A Lua script that runs in Redis."""

import hashlib
from importlib.resources import files

from adbandit.storage.schema import generate_lua_constants


class Script:
    """The schema's constants, `lua/prelude.lua` and the named files, concatenated in order."""

    def __init__(self, *file_names: str, writes: bool = True) -> None:
        directory = files("adbandit.storage") / "lua"
        parts = [
            (directory / f"{name}.lua").read_text("utf-8") for name in ("prelude", *file_names)
        ]
        self.source = "".join([generate_lua_constants(), *parts]).encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()
        self.writes = writes
