"""Runs a launched script as a chain of small batch jobs, so that no process stays on the login node.

`submitter.py` queues the first job. In each job, `renewal.py` queues the next one before it starts the script, and the
scheduler holds that back until its predecessor is gone. So a job that is lost at any later moment has a successor.
`chain.py` has what they share with the commands that look at a launch or stop it.
"""
