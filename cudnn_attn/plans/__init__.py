"""Plans, the per-thread managers that cache them, and the ways to look at both."""
