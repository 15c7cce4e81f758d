"""The six functions: from what a user writes to one Problem, and back to their result."""
