"""Runs a script detached or over SSH, and reaches such a run later.

`launches.py` starts a script under a *keeper*, a small parent process that outlives the terminal. For another host,
`client.py` connects by `ssh.py` to an *agent*, which mirrors the project there, builds its environment, and launches
the script in the same way. Nothing stays on the host but files and the script itself. With `as_job/`, the keeper and
the script run in a batch job instead.

`sending.py` and `fetching.py` each have both sides of one direction. They merge journals by `copies.py`, and move files
by `transfer.py`. The host's `ledger.py` remembers what has crossed.
"""
