"""One step of training or evaluation."""
