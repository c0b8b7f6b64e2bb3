"""DepGPO: credit along read-write dependencies (Li et al., arXiv:2610.03634)."""
