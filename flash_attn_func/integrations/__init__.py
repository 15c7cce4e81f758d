"""What plugs ours into other libraries. None is imported before its adapter is used."""
