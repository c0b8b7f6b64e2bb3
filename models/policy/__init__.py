"""The terminal agent's policy: its conversations, its loss and its update."""
