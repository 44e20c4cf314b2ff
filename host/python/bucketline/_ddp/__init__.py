"""The wrapper, and what connects autograd to the native reducer."""
