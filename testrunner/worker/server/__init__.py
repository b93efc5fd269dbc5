"""Importing in a server what its jobs will need, without any job being able to tell.

A server records what each import read and changed, undoes the changes, and hides the module. When a job
imports it, the record is replayed. If the module would now read something else, the job starts again from a
server that has not imported it.
"""
