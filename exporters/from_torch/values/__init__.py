"""The stand-ins that the model gets in the place of tensors and numbers, and their memory."""
