"""The experiment of the graph model views paper, run on a real index."""
