"""A model with its optimizer, and the steps that a run takes with them."""
