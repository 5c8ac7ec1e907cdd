"""What a checkpoint says about conversations, and what may be kept from one turn to the next."""
