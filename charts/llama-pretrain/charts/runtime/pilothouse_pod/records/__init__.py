"""Every other format that is stored or sent. The command imports this too."""
