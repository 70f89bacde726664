"""From a bundle to a staged release."""
