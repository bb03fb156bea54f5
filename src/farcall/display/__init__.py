"""All that farcall shows to people: progress while a run goes on, and the status and report of a journal.

Tasks' names, output and errors may hold anything, so they are made harmless before they reach a terminal or a page.
"""
