"""What users do with history: why, replay, rollback, fork, compare, impact, export."""
