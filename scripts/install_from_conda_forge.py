"""Install conda-forge packages without conda: `install_from_conda_forge.py PREFIX SPEC...`.

The Makefile runs this on the machine's own `python3`, to get Python or Valkey where one is missing.
"""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_packages(prefix: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    # The prefix is written into the installed files, so it must be absolute.
    asyncio.run(install_packages(Path(sys.argv[1]).resolve(), sys.argv[2:]))
