"""Values as bytes, and back. It does no I/O."""
