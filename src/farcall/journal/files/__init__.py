"""Records what tasks used, and judges by that whether a result or a checkpoint still holds.

A call's key covers only its code and arguments. Files, variables and packages are observed on the worker, as *facts*.
`recording.py` stores those with each result as its *evidence*. On a resume, `changes.py` compares one fact with the
present and `checks.py` applies the rule. `judge.py` is what the rest of the journal talks to.
"""
