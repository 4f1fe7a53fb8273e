"""Users' graph files to PyG ``Data``, and results back to files."""
