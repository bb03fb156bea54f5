"""All that serves the results which earlier releases recorded, in formats 1 and 2.

An unchanged program must resume from any released journal, and a result is found only under the key that its release
made. So `formats.py` can still make those keys, and `keying.py` gives them to each call. The other modules judge the
older evidence. No new result is recorded in these formats, and none of this runs for a journal that has no such
results.
"""
