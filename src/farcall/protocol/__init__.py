"""The records that pass between the client, a supervisor and a child.

The client sends an `Order`, which holds a `Request` that only the child reads. The child answers with an `Outcome`,
which the supervisor puts in a `Report`. Values travel within these as cells.
"""
