"""What we are measured against, on any device, each at its best."""
