"""A site is a back end with its options, under a name that a person gave it in `farcall.toml`.

`files.py` finds and parses those files, `keys.py` checks what was typed there, and `site.py` looks a name up.
"""
