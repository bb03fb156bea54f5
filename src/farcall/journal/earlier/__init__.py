"""All that serves the results which earlier releases recorded, in formats 1 and 2.

An unchanged program must resume from any released journal, and a result is found only under the key that its release
made. So `formats.py` can still make those keys, and `keying.py` gives them to each call. `judging.py` says whether a
result that was found still holds, with the help of the other modules. No new result is recorded in these formats.
"""
