"""Questions asked of a study or of a fitted result."""
