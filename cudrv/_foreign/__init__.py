"""Other libraries' arrays, on the device and on the host.

No library is imported here. One is recognised only if the program has imported it. Errors are phrases, to which the
caller adds the argument's name.
"""
