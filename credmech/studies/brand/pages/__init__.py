"""Draw a news page: its layout, its fonts, and the pictures that users bring."""
