"""`MasterWeights`: f32 copies of 16-bit parameters."""
