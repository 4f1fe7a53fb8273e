"""The topology, built once, and what is drawn from it: batches, walks and negatives."""
