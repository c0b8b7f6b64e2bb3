"""Queen's model: a frozen expert encoder, a bridge, and a decoder that knows the chess tokens."""
