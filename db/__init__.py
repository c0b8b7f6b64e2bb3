"""Tables, views, bulk writers and queries."""
