"""The command-line interface, which parses arguments and renders the results of the API."""
