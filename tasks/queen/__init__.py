"""The tasks of Queen's rounds."""
