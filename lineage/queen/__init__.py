"""What users do with Queen's history."""
