# A placeholder: see setup.py.
