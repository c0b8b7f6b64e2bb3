"""RC-OPD's history: replay, impact, export and a chain's story."""
