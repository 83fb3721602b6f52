"""`gmv profile`: estimate from a sample how much of the input repeats, and how long a run takes."""
