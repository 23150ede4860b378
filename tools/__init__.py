"""Programs for the project's own use. They are not part of the package."""
