"""Queen's tables, and their writers and readers."""
