"""Set-up without a screen, from a text file on the card's first partition."""
