"""Everything in torch, and chat endpoints. Nothing here needs a database or a scheduler."""
