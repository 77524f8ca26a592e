"""Tools and their calls, as far as every dialect treats them alike."""
