"""Score a stream of chunks, in this process or in many."""
