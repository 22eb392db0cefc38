"""Campaigns: their records, and the copies of their ads in each placement."""
