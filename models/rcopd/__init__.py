"""RC-OPD's student, teacher and loss."""
