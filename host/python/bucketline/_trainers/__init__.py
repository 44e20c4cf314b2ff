"""What Lightning, Fabric, Accelerate and the Transformers Trainer need. None of them is imported here."""
