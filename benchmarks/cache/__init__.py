"""What the node's cache saves, and what it costs."""
