"""What the bucket holds and costs, and removing what is no longer needed."""
