"""What users do with stored trajectories: read, replay and export them."""
