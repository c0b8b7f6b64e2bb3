"""Language models in the role of teacher, merger or judge, behind an endpoint or in this process."""
