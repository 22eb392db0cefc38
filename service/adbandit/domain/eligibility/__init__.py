"""Eligibility rules: which ads may fill a slot. `registry` lists them, and `base` defines them."""
