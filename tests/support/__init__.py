"""What the tests share: worlds to run ranks in, and steps to compare with the reference."""
