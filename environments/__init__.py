"""The outside world: chess engines and files; the sandbox, its tracer and task formats."""
