"""What a hold does to the user's NumPy arrays: it freezes them, and gives them types that can fetch when read."""
