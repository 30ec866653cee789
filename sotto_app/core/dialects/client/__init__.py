"""The APIs in which clients call Sotto."""
