"""HTTP. `serving` answers the paths that page views hit, and FastAPI the rest."""
