"""One pool of jobs, for every scheduler. The jobs take their work from the spool.

A scheduler adds a `JobDialect`, which builds its commands and reads their answers. The pool does the rest:

    pool.py       joins the parts, and turns them in two threads
    sizing.py     says how many jobs each shape should have, and of what length
    planner.py    decides which jobs to let go and which to ask for
    allocator.py  runs the commands for that, and deals with refusals
    fleet.py      knows the state of each job, and what its end means
    roster.py     keeps the list of jobs for a later run
    earlier.py    follows the work that a run with a journal has left, and `inheritance.py` hands its jobs on

The schedulers of sites, with a `SiteDialect`, share more: their options, the shapes and times that a site takes
(`site_shapes.py`), the script and the `worker.py` that each job runs, and a `watchdog.py` beside the client.
"""
