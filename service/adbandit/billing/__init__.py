"""Turns delivery into exact charges, and charges into invoices. Money is in integer micros."""
