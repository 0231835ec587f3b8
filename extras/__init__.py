"""What a user may never need. Delete a file here, or the folder, and only that capability goes."""
