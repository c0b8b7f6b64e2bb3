"""Chess outside the model: engines, users' files, generated endgames and matches."""
