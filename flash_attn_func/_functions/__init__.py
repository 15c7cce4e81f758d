"""The public attention functions, and what makes each one a leaf to tracers."""
