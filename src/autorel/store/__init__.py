"""What a work directory holds, and how it is read and replaced safely."""
