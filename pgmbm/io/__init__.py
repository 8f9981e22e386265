"""Files in and out. This folder holds what every reader and writer shares."""
