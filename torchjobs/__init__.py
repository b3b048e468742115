"""The in-pod job. It runs on the Python of the user's image, 3.10 or newer."""
