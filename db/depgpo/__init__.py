"""DepGPO's tables, with their writers and readers."""
