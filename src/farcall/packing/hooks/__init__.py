"""Makes other libraries' picklers use farcall's rules."""
