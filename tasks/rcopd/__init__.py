"""RC-OPD's tasks."""
