"""All that runs inside test processes.

Whatever this package imports is visible to users' tests, so it keeps to the standard library and pytest.
"""
