"""What a chat template makes of a conversation, found by rendering it."""
