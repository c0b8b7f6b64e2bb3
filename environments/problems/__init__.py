"""Problems with a checkable answer: users' files, a generated family, and the check of an answer."""
