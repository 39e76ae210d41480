"""What it takes to make any chat template show all of a conversation. `ChatTemplate` is the way in."""
