"""`attach`: bucketline on a model under FSDP2, or under the composable `replicate`."""
