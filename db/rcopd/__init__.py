"""RC-OPD's tables and queries."""
