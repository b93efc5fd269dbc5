"""The process of a slot: it starts a pytest session, holds its session fixtures, and forks each job from there."""
