"""RC-OPD's pages."""
