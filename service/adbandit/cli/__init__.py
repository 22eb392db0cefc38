"""The `adbandit` command."""

from adbandit.cli.app import main

__all__ = ["main"]
