"""This package adopts the work that went on after an earlier run's script had died.

Each batch that may outlive its client carries a *manifest*: the keys of its calls, and the ids that their results are
to have. With that, any later process can record the results as the dead run would have. They are then found and judged
like all others, and a call whose earlier attempt still runs waits for that.

    manifests.py   says what a batch is, without the nodes
    collecting.py  records what jobs have kept
    claims.py      matches this run's calls with the batches that still run
    following.py   joins these for a run
    survey.py      looks without changing anything, for `farcall status`
    ending.py      stops it all, for `farcall cancel` and at the script's end
"""
