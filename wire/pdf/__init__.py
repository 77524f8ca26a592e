"""A PDF's text, read in a process of its own.

A few kilobytes can ask pypdf for minutes and gigabytes.
"""
