"""Gets the user's modules and files, and farcall itself, to workers that lack them.

A pickle names an imported function only by its module, so that module must be there. A module is *private* if no
installer put it where it is; those are sent. On the client, `origins.py` finds them, `snapshots.py` reads their files,
and `collecting.py` encodes those as *bundles*. On a worker, `placement.py` unpacks a bundle and `importing.py` imports
from it. `packages/` deals with installed packages, and `world/` with what the script has changed since its imports.
"""
