"""The classes that users hand to SB3, and the parts that they share."""
