"""The `bucketline` command."""
