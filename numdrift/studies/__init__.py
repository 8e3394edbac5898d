"""One module per notebook: decides what to capture and returns findings."""
