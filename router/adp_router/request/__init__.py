"""The life of a request, apart from the protocol that carries it."""
