"""Packs calls and columns, in the thread that submits them."""
