"""Files that hold data, and a user's table cell by cell."""
