"""Single connections on the event loop."""
