"""Array primitives: the stored hash, and the backends that shared execution runs on."""
