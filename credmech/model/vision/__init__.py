"""The image encoder, and which pixels lie behind each image token."""
