"""A PDF's text, read in a process of its own.

A few kilobytes can ask pypdf for minutes and gigabytes. A thread could be neither stopped nor
limited, and would share the interpreter with every stream. A process can be held to both limits.
"""
