"""The lineage browser: read-only pages rendered on the server."""
