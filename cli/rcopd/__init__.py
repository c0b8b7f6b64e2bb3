"""RC-OPD's commands."""
