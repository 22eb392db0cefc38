"""Paces campaigns and divides requests among them. No I/O happens here."""
