"""Run the model files of chemprop v2. Neither chemprop nor Lightning is imported."""
