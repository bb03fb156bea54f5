"""The kernel's view of a task's files.

A seccomp filter stops each system call that takes a path, in the child and in all that it starts. A watcher process
traces them with ptrace, notes the call and lets it go on. Other calls run at full speed.
"""
