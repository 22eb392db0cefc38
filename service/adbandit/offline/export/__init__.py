"""Exports the decision log as a table, with one row per decision."""
