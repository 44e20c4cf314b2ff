"""Small helpers that the other subpackages share."""
