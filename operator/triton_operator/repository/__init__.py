"""The volume: layout, records, atomic publishing, recovery and the lock."""
