"""Queen: search distillation for chess explanations (Bhaskar, Cheng and Chen, arXiv:2610.03695)."""
