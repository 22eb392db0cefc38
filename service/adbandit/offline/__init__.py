"""Offline evaluation: simulation on known CTRs, replay of logs, and export of the decision log."""
