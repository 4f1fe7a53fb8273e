"""Neighbour sampling, the loaders, random walks and negatives."""
