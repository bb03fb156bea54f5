"""The back end `ssh://`: Dask on each of a few hosts, with files that travel.

On the client, `backend.py` is a list of back ends with one `SshServer` for each host. That keeps one connection to
an agent, which `host.py` turns into a Dask cluster of one worker behind the usual adapter. `peer.py` carries the calls
both ways. Nothing listens on a port, and hosts never talk to each other.

The project's folder at home is the only true one (`home.py`, `arrivals.py`).
Each child process on a host works in a copy of its own,
which holds what the batch needs and is compared with that afterwards (`copies.py`). Whatever else a task looks for
is added as it does so (`lookups.py`). A host keeps the content that has crossed, and links it into the copies
(`contents.py`).
"""
