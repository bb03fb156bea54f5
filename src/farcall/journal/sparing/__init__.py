"""This package spares the dependents of a task that has run again and given what it gave before.

A key holds the ids of the results that its call needs, so a new result would make all its dependents run. If it equals
an earlier one, it stands in keys under that one's id. That is only for arguments: `after=` keeps the true id.

A task can also have effects that are neither its value nor a file that was seen. Such a result is *opaque*, and is
never equal to another. Nor may an equal result further down hide that it has run, or that a task has changed its files.
So each result has a *horizon*: the latest run in which that happened to it, or to anything that it comes from. A result
can equal only one that lies under the same horizon. A result that was never compared counts as opaque.

    findings.py    stores what was found, and gives the ids for keys
    comparing.py   decides which results are compared, and with which
    equality.py    says whether two results are equal
    own_code.py    finds the pickles whose meaning depends on the user's code
"""
