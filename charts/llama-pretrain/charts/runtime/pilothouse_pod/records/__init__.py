"""The formats that are stored or sent, apart from the run in spec/. The `pilothouse` command imports them too."""
