"""The ResNet basic block, for inference and for training."""
