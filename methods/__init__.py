"""The papers' rules, as pure functions over typed records."""
