"""One file per library, imported when an object of that library is first packed."""
