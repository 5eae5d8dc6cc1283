"""The train step, the epoch loop and its schedule."""
