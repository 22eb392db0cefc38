"""`adbandit restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from adbandit.cli.console import print_warnings
from adbandit.cli.options import DEFAULT_DATA, DataDir, RedisUrl
from adbandit.formatting import format_count


def restore_store(
    file: Annotated[Path, Argument(help="A file written by `adbandit backup`.")],
    force: Annotated[bool, Option("--force", help="Replace the store's contents.")] = False,
    redis: RedisUrl = None,
    data: DataDir = DEFAULT_DATA,
) -> None:
    """Load a backup into the store."""
    from adbandit.cli.storage import describe_store, run_store_operation
    from adbandit.storage.backup.file_format import validate_backup
    from adbandit.storage.backup.restore import restore_backup
    from adbandit.storage.redis.client import RedisClient
    from adbandit.storage.redis.server_checks import check_server

    async def check_and_restore(client: RedisClient) -> None:
        print(f"Restoring {file} into {describe_store(redis, data)}", flush=True)
        print_warnings(await check_server(client))
        await restore_backup(client, file, header, force)

    header = validate_backup(file)
    run_store_operation(redis, data, check_and_restore, create=True)
    print(f"Restored {format_count(len(header.placements), 'placement')}, as of {header.taken_at}.")
