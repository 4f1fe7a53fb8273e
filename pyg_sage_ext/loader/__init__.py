"""PyG's loader classes, as adapters over `sampling`."""
