"""The confined process in which a manager meets a user's model."""
