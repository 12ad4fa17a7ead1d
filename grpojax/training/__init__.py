"""The loop and what it calls: planning, batch collection, validation and stopping."""
