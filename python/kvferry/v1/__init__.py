"""Messages generated from proto/ by scripts/generate-proto."""
