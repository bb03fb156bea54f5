"""Files, threads, processes, and all that differs between Linux, macOS and Windows.

Other packages ask the modules here, which choose between `posix/` and `windows/`. This code also runs in engines' own
processes, so it uses only the standard library.
"""
