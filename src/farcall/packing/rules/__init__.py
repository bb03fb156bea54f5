"""The rules for objects that pickle refuses or copies wrongly, in one file for each library.

`registry.py` imports a file when an object of its library is first packed. A file defines:

- `rule_for(cls)`, which returns the rule for instances of `cls`, or None. A rule returns a recipe as `__reduce__`
  would, or NotImplemented for the usual way, or raises `PackError`.
- Optionally `installed_rule_for(cls)`, if other libraries' picklers should get fewer rules under `install()`.
- Optionally `classes()`, the classes for which `install()` hooks plain pickle, and `watch()`, which starts whatever
  must see objects being made.

The functions that recipes name, such as `make_lock` and `fill_local`, run on the receiver. Stored payloads name them
too, so they keep their names, modules and arguments.
"""
