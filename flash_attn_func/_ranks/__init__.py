"""A pass over tokens that are spread across ranks. Like a back end, it knows no autograd."""
