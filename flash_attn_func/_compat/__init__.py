"""Other libraries' interfaces, each translated into calls of ours."""
