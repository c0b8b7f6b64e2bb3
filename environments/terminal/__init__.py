"""A traced terminal in a sandbox, and the task formats that it runs."""
