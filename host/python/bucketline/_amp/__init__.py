"""Loss scaling and clipping, for dense and sparse gradients."""
