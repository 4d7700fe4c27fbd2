"""What is stored or sent. Later releases must read it."""
