"""From what a user writes to one Problem, and from its results back to theirs."""
