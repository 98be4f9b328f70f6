"""What is done to the region, and when."""
