"""Turns objects into bytes and back, so that each arrives behaving as it did or is refused by name.

It builds on cloudpickle, and knows nothing of tasks. A *rule* is a function that says how to take one kind of object
apart, in the form of `__reduce__`; what it returns is a *recipe*. `registry.py` finds the rule for a type, `pickler.py`
and `parts.py` apply the rules, and `refusals/` explains a failure.

A recipe names the function that rebuilds the object, and payloads are stored. So no such function may be renamed or
moved, nor may its arguments change.
"""
