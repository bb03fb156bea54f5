"""Questions about objects and code that are answered without packing them."""
