"""Published weights, as both ends hold them."""
