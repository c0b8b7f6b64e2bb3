"""Seeded Harbor tasks, with held-out splits and imperfect demonstrations."""
