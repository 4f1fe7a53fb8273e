"""What a task learns from: the graph, encoded columns, targets, splits and the schema."""
