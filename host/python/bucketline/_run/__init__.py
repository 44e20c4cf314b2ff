"""What `bucketline run` changes in the processes that it starts."""
