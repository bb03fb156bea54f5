"""Records what tasks used, and judges by that whether a result or a checkpoint still holds.

`recording.py` stores the facts that workers report, and `checks.py` holds the rule.
"""
