"""What travels: the neutral request, events and errors, and each dialect's spelling of them.

Everything here is pure: no I/O, no trio, no torch. Only `pdf` uses a process, under `confinement`.
"""
