"""Portable backups of the whole store."""
