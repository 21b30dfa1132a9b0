"""A run from `train` to its verdict, and what it leaves in the bucket."""
