"""One file for each way in which models write calls. `text/tools/__init__.py` says how to add one."""
