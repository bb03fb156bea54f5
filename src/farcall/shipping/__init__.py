"""Gets the user's modules and files, and farcall itself, to workers that lack them."""
