"""Keeps what the arrays, tensors and memoryviews of one payload share.

The pickler lists those that it meets. If the memory of some overlaps, it packs the payload a second time, with one
block for each such group and its members as views of that block. An array that overlaps no other travels as ever.
"""
