"""Scripts to run. As a package, it is not hidden by an installed one of the same name."""
