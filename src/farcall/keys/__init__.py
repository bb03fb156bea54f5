"""What makes two calls the same: fingerprints of objects, code and files."""
